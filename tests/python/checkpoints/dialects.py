"""Writes weights under the names, layouts and configs that each exporter uses."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

from . import hybrid_dialects
from .families import HYBRIDS, ROUTERS, as_in_transformers, is_projection, make_config, make_weights
from .oracle import build_oracle, run_oracle
from .quantizers import fp8, mxfp4, nvfp4
from .threads import one_thread

_PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass
class Checkpoint:
    config: dict
    weights: dict  # float32 and dequantised, with each expert apart: what the oracle runs
    tensors: dict = field(default_factory=dict)  # what the files hold
    other_files: dict = field(default_factory=dict)  # name → JSON

    def expected_logits(self):
        return run_oracle(build_oracle(self.config, self.weights))

    def store_modelopt(self, module, quantized):
        self.weights[f"{module}.weight"] = quantized.values()
        self.tensors[f"{module}.weight"] = quantized.codes
        self.tensors[f"{module}.weight_scale"] = quantized.scales
        self.tensors[f"{module}.weight_scale_2"] = quantized.global_scale
        self.tensors[f"{module}.input_scale"] = torch.tensor(0.01)

    def store_compressed(self, module, quantized):
        self.weights[f"{module}.weight"] = quantized.values()
        self.tensors.pop(f"{module}.weight", None)
        self.tensors[f"{module}.weight_packed"] = quantized.codes
        self.tensors[f"{module}.weight_scale"] = quantized.scales
        if quantized.global_scale is not None:
            self.tensors[f"{module}.weight_global_scale"] = 1 / quantized.global_scale.reshape(1)
            self.tensors[f"{module}.input_global_scale"] = torch.tensor([100.0])

    def store_fp8(self, module, block=None, scale_name="weight_scale"):
        """With one scale for the matrix, unless `block` gives the rows and columns of each."""
        weight = self.weights[f"{module}.weight"]
        codes, scales, self.weights[f"{module}.weight"] = fp8(weight, block or weight.shape)
        self.tensors[f"{module}.weight"] = codes
        self.tensors[f"{module}.{scale_name}"] = scales if block else scales.reshape(())

    def store_blocks(self, module, quantized):
        self.weights[f"{module}.weight"] = quantized.values()
        del self.tensors[f"{module}.weight"]
        self.tensors[f"{module}.blocks"] = quantized.codes.unflatten(1, (-1, 16))
        self.tensors[f"{module}.scales"] = quantized.scales

    @one_thread()
    def write(self, folder, shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        files = {"config.json": self.config} | self.other_files
        names = sorted(self.tensors)
        # Dealt in turn, so that a weight and its scales land in different shards.
        weight_map = {
            name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
            if shards > 1
            else "model.safetensors"
            for index, name in enumerate(names)
        }
        for shard in set(weight_map.values()):
            held = {
                name: self.tensors[name].contiguous().clone() for name in names if weight_map[name] == shard
            }
            save_file(held, folder / shard, metadata={"format": "pt"})
        if shards > 1:
            files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2))
        return folder


def _quantize(checkpoint, store, quantizer, within):
    for name in [name for name in checkpoint.weights if is_projection(name) and within in name]:
        store(name.removesuffix(".weight"), quantizer(checkpoint.weights[name]))


def as_modelopt(checkpoint, within, excluded):
    _quantize(checkpoint, checkpoint.store_modelopt, nvfp4, within)
    settings = {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "exclude_modules": excluded,
    }
    checkpoint.other_files["hf_quant_config.json"] = {
        "producer": {"name": "modelopt"},
        "quantization": settings,
    }
    checkpoint.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.02)
    checkpoint.tensors["model.layers.0.self_attn.v_proj.v_scale"] = torch.tensor(0.02)


def _as_compressed(checkpoint, format, within, excluded):
    _quantize(checkpoint, checkpoint.store_compressed, nvfp4 if format == "nvfp4" else mxfp4, within)
    strategy, group_size = ("tensor_group", 16) if format == "nvfp4" else ("group", 32)
    weights = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": strategy,
        "group_size": group_size,
    }
    checkpoint.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": f"{format}-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": excluded,
    }


def _as_gpt_oss(checkpoint):
    _quantize(checkpoint, checkpoint.store_blocks, mxfp4, ".experts.")
    excluded = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    checkpoint.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": excluded}


def _as_published(family, tensors):
    if family == "qwen3_moe":
        return tensors
    older_granite_names = {
        "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    }
    tensors = as_in_transformers(family, tensors)
    for newer, older in older_granite_names.items():
        tensors = {name.replace(newer, older): tensor for name, tensor in tensors.items()}
    return tensors


@one_thread()
def make_checkpoint(family, dialect="bf16", gate_to_up=0.8, edit=None, **config_changes):
    """`dialect` is bf16, fp16, fp32, modelopt, compressed-nvfp4, compressed-mxfp4 or gpt-oss-mxfp4.

    For a hybrid it is one of hybrid_dialects.DIALECTS.
    `edit(name, weight)` may replace each weight before it is stored.
    """
    dtype = _PLAIN.get(dialect, torch.bfloat16)
    config = make_config(family, torch_dtype=str(dtype).removeprefix("torch."), **config_changes)
    weights = make_weights(config, gate_to_up)
    tensors = {name: (edit(name, weight) if edit else weight).to(dtype) for name, weight in weights.items()}
    checkpoint = Checkpoint(config, {name: tensor.float() for name, tensor in tensors.items()}, tensors)
    if family in HYBRIDS:
        hybrid_dialects.publish(checkpoint, dialect)
        return checkpoint

    # Exporters quantise linear modules, so they pass over the experts of families that fuse them.
    excluded = ["lm_head", ROUTERS[family]] if family in ROUTERS else ["lm_head"]
    within = ""
    if family in ("gpt_oss", "granitemoe"):
        within = "self_attn"
        excluded.append(r"re:.*\.(mlp|block_sparse_moe)\.")
    if dialect == "modelopt":
        as_modelopt(checkpoint, within, excluded)
    elif dialect.startswith("compressed-"):
        _as_compressed(checkpoint, dialect.removeprefix("compressed-"), within, excluded)
    elif dialect == "gpt-oss-mxfp4":
        _as_gpt_oss(checkpoint)
    else:
        assert dialect in _PLAIN, dialect
    checkpoint.tensors = _as_published(family, checkpoint.tensors)
    return checkpoint
