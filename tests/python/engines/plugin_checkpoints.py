"""Tiny checkpoints for the plug-ins: those that they run, and those that they must refuse."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from checkpoints import Checkpoint, make_checkpoint, quantizers
from checkpoints.dialects import as_modelopt
from checkpoints.exports import Case, stored_config, stored_tensors
from checkpoints.families import VOCABULARY, Weights, make_config, make_weights


def _qwen(dialect="bf16"):
    """Two ranks can split its experts into whole blocks. gpt-oss keeps a width of 96, which they cannot."""
    checkpoint = make_checkpoint("qwen3_moe", dialect, moe_intermediate_size=128)
    if dialect.startswith("compressed"):  # The engines take a plain name only if it is whole.
        checkpoint.config["quantization_config"]["ignore"] = ["lm_head", r"re:.*\.gate$"]
    return checkpoint


def _with_modelopt_settings(checkpoint, **changes):
    checkpoint.other_files["hf_quant_config.json"]["quantization"] |= changes
    return checkpoint


def _calibrated(dialect):
    """It declares FP4 activations, for which the engines have other classes."""
    checkpoint = _qwen(dialect)
    (group,) = checkpoint.config["quantization_config"]["config_groups"].values()
    group["input_activations"] = group["weights"] | {"dynamic": "local" if "nvfp4" in dialect else True}
    return checkpoint


def _weight_only():
    checkpoint = _qwen("compressed-nvfp4")
    checkpoint.tensors = {
        name: held for name, held in checkpoint.tensors.items() if "input_global" not in name
    }
    return checkpoint


def _quantized_head():
    checkpoint = _qwen("modelopt")
    checkpoint.store_modelopt("lm_head", quantizers.nvfp4(checkpoint.weights["lm_head.weight"]))
    return _with_modelopt_settings(checkpoint, exclude_modules=["mlp.gate"])


def _mixed():
    """NVFP4 experts, and plain attention."""
    checkpoint = _qwen()
    as_modelopt(checkpoint, ".experts.", [])
    experts = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers = {f"model.layers.{layer}.mlp.experts": experts for layer in range(2)}
    _with_modelopt_settings(checkpoint, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    checkpoint.config["quantization_config"] = settings
    return checkpoint


def _granite(attention):
    """As `nybble quantize` writes it."""
    with tempfile.TemporaryDirectory() as scratch:
        _, folder, _ = Case("granitemoe", "nvfp4", attention).write(Path(scratch))
        config, tensors = stored_config(folder), stored_tensors(folder)
    weights = make_weights(config)
    for name in [name for name in weights if f"{name}_packed" in tensors]:
        codes, scales, divisor = (tensors[f"{name}_{part}"] for part in ("packed", "scale", "global_scale"))
        weights[name] = quantizers.Quantized(codes, scales, 1 / divisor).values()
    return Checkpoint(config, weights, tensors)


def _glm():
    """A family that nybble's engine lacks: a shared expert, biased sigmoid scores and a routing scale."""
    config = make_config("qwen3_moe", moe_intermediate_size=128)
    weights = Weights(make_weights(config))
    config |= {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "use_qk_norm": True}
    config |= {"n_routed_experts": config.pop("num_experts"), "n_shared_experts": 1, "n_group": 1}
    config |= {"topk_group": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}
    config |= {"partial_rotary_factor": 0.5}
    for block in (f"model.layers.{layer}.mlp" for layer in range(2)):
        weights.add(f"{block}.gate.e_score_correction_bias", (8,), 0.3)
        for projection in ("gate_proj", "up_proj", "down_proj"):
            weights.linear(f"{block}.shared_experts.{projection}", 128, 128, 1.0)
    checkpoint = Checkpoint(config, dict(weights), {name: held.bfloat16() for name, held in weights.items()})
    as_modelopt(checkpoint, "", ["lm_head", "*.mlp.gate"])
    return checkpoint


def _glm_with_mtp(head):
    """Its MTP layer is plain, and has no head of its own. The target's `head` is bf16 or nvfp4."""
    checkpoint = _glm()
    checkpoint.config["num_nextn_predict_layers"] = 1
    weights = Weights(
        (name.replace("layers.1.", "layers.2."), weight)
        for name, weight in checkpoint.weights.items()
        if "layers.1." in name
    )
    weights.linear("model.layers.2.eh_proj", 128, 256, 1.0)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        weights.norm(f"model.layers.2.{norm}", 128)
    checkpoint.tensors |= {name: weight.bfloat16() for name, weight in weights.items()}
    excluded = ["*.mlp.gate", "model.layers.2.self_attn*", "model.layers.2.mlp*", "model.layers.2.eh_proj"]
    if head == "nvfp4":
        checkpoint.store_modelopt("lm_head", quantizers.nvfp4(checkpoint.weights["lm_head.weight"]))
    else:
        excluded += ["lm_head", "model.layers.2.head"]  # vLLM 0.26 would load the first into the second.
    return _with_modelopt_settings(checkpoint, exclude_modules=excluded)


def _hybrid():
    """Qwen3.5, whose files join q, k and v of Gated DeltaNet, and whose engines join z to them."""
    checkpoint = make_checkpoint("qwen3_5_moe", "all-nvfp4")
    settings = _qwen("compressed-nvfp4").config["quantization_config"]
    checkpoint.config["quantization_config"]["config_groups"] = settings["config_groups"]
    checkpoint.config["quantization_config"]["ignore"] += ["re:.*visual.*"]
    return checkpoint


def _with_fp8_experts(dialect):
    """In the second layer. It is only constructed, so the tensors do not matter."""
    checkpoint = _mixed() if dialect == "modelopt" else _qwen("compressed-nvfp4")
    settings = checkpoint.config["quantization_config"]
    if dialect == "modelopt":
        settings["quantized_layers"]["model.layers.1.mlp.experts"] = {"quant_algo": "FP8_PB_WO"}
        return checkpoint
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    settings["config_groups"]["group_0"]["format"] = settings["format"]
    settings["config_groups"]["group_0"]["targets"] = [r"re:.*layers\.0\..*", r"re:.*self_attn.*"]
    settings["config_groups"]["group_1"] = {
        "targets": [r"re:.*layers\.1\.mlp\.experts.*"],
        "format": "float-quantized",
        "weights": fp8 | {"strategy": "channel"},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return checkpoint


def _layers_listed_elsewhere():
    checkpoint = _mixed()
    del checkpoint.config["quantization_config"]["quantized_layers"]
    return checkpoint


def _without(suffix):
    checkpoint = _qwen("modelopt")
    del checkpoint.tensors[f"model.layers.1.{suffix}"]
    return checkpoint


def _fp8():
    checkpoint = _qwen()
    checkpoint.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return checkpoint


def _all_excluded():
    checkpoint = _qwen()
    as_modelopt(checkpoint, "no such layer", ["*"])
    return checkpoint


_gpt_oss = partial(make_checkpoint, "gpt_oss", "gpt-oss-mxfp4", num_key_value_heads=2)


MAKERS = {
    "modelopt": partial(_qwen, "modelopt"),
    "modelopt head": _quantized_head,
    "modelopt mixed": _mixed,
    "modelopt dense with biases": partial(make_checkpoint, "llama", "modelopt", attention_bias=True),
    "compressed nvfp4": _weight_only,
    "compressed nvfp4 calibrated": partial(_calibrated, "compressed-nvfp4"),
    "compressed mxfp4": partial(_qwen, "compressed-mxfp4"),
    "compressed mxfp4 calibrated": partial(_calibrated, "compressed-mxfp4"),
    "gpt-oss": _gpt_oss,
    "granite": partial(_granite, "nvfp4"),
    "granite with fp8 attention": partial(_granite, "fp8"),
    "glm": _glm,
    "hybrid": _hybrid,
    "mtp with a bf16 head": partial(_glm_with_mtp, "bf16"),
    "mtp with an nvfp4 head": partial(_glm_with_mtp, "nvfp4"),
    "modelopt with fp8 experts": partial(_with_fp8_experts, "modelopt"),
    "compressed with fp8 experts": partial(_with_fp8_experts, "compressed"),
    "layers listed elsewhere": _layers_listed_elsewhere,
    "plain": _qwen,
    "fp8": _fp8,
    "all excluded": _all_excluded,
    "blocks of 32": lambda: _with_modelopt_settings(_qwen("modelopt"), group_size=32),
    "no expert scales": partial(_without, "mlp.experts.5.up_proj.weight_scale"),
    "no global scale": partial(_without, "self_attn.k_proj.weight_scale_2"),
    "sharper gpt-oss": partial(_gpt_oss, hidden_act_alpha=2.0),
}


def inputs(checkpoint):
    """Token ids, and hidden states [tokens, hidden]."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(70, checkpoint.weights["model.norm.weight"].numel(), generator=generator)
    return torch.randint(VOCABULARY, (len(x),), generator=generator), x.bfloat16()
