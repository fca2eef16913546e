"""DeepSeek-V4 with one layer of each kind, under DeepSeek's names, and transformers' model of it."""

import contextlib
import re
from unittest import mock

import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from .dialects import Checkpoint
from .families import VOCABULARY, Weights
from .oracle import run_oracle
from .quantizers import fp8, mxfp4, nvfp4
from .threads import one_thread

# Past two entries of the heavily compressed layer.
TOKENS = torch.randint(3, VOCABULARY, (300,), generator=torch.Generator().manual_seed(0)).tolist()
DIALECTS = ("bf16", "deepseek", "nvidia")
# A GPU's kernels need the published sizes of heads, and its fastest ones wider groups.
GPU_SIZES = {"num_attention_heads": 16, "head_dim": 512, "index_head_dim": 128, "o_lora_rank": 256}
SELECTING = {"index_topk": 8}
# For run_with_margins(). Rounding moves an entry's score by about a twentieth of a deviation.
CLEAR_MARGIN = 0.15

_CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 128, 4, 0],  # The last is the prediction block's.
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "sliding_window": 24,  # short, so that entries get much of the attention
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 512,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 1.75,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 512,
    "rope_theta": 300,
    "compress_rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8,
        "beta_fast": 4,
        "beta_slow": 1,
        "original_max_position_embeddings": 64,
    },
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_FLOAT32 = r"hc_|attn_sink|\.ape|gate\.bias"
_FP8 = r"attn\.(indexer\.wq_b|wq_a|wq_b|wkv|wo_a|wo_b)\.|shared_experts|mtp\.0\.e_proj"


def _add_mixer(weights, name, hidden, mixes, scales):
    weights.add(f"{name}_fn", (mixes, 4 * hidden), (4 * hidden) ** -0.5)
    weights.add(f"{name}_base", (mixes,), 0.7)
    weights.add(f"{name}_scale", (scales,), 0.15, mean=0.6)


def _add_compressor(weights, module, hidden, ratio, size):
    width = 2 * size if ratio == 4 else size
    weights.linear(f"{module}.wkv", width, hidden, 1.0)
    weights.linear(f"{module}.wgate", width, hidden, 1.0)
    weights.add(f"{module}.ape", (ratio, width), 1.0)
    weights.norm(f"{module}.norm", size)


def _add_attention(weights, module, config, ratio):
    hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    outputs = groups * config["o_lora_rank"]
    # No gain is 1, so that each norm is needed.
    weights.linear(f"{module}.wq_a", rank, hidden, 2.0)
    weights.linear(f"{module}.wq_b", heads * size, rank, 0.3)
    weights.linear(f"{module}.wkv", size, hidden, 0.4)
    weights.norm(f"{module}.q_norm", rank)
    weights.norm(f"{module}.kv_norm", size)
    weights.add(f"{module}.attn_sink", (heads,), 1.0, mean=3.0)
    weights.linear(f"{module}.wo_a", outputs, heads * size // groups, 1.0)
    weights.linear(f"{module}.wo_b", hidden, outputs, 1.8)
    if ratio:
        _add_compressor(weights, f"{module}.compressor", hidden, ratio, size)
    if ratio == 4:
        index_heads, index_size = config["index_n_heads"], config["index_head_dim"]
        _add_compressor(weights, f"{module}.indexer.compressor", hidden, ratio, index_size)
        weights.linear(f"{module}.indexer.wq_b", index_heads * index_size, rank, 1.0)
        weights.linear(f"{module}.indexer.weights_proj", index_heads, hidden, 1.0)


def _add_experts(weights, module, config, hashed):
    hidden, width, count = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    weights.linear(f"{module}.gate", count, hidden, 2.0)
    if hashed:
        order = torch.rand(VOCABULARY, count, generator=torch.Generator().manual_seed(1)).argsort()
        weights[f"{module}.gate.tid2eid"] = order[:, : config["num_experts_per_tok"]].contiguous()
    else:
        weights.add(f"{module}.gate.bias", (count,), 0.5)
    for expert in [*(f"experts.{index}" for index in range(count)), "shared_experts"]:
        # Gate and up often pass the limit.
        weights.linear(f"{module}.{expert}.w1", width, hidden, 1.6)
        weights.linear(f"{module}.{expert}.w3", width, hidden, 2.0)
        weights.linear(f"{module}.{expert}.w2", hidden, width, 0.3)


def _make_weights(config):
    weights, hidden = Weights(), config["hidden_size"]
    weights.add("embed.weight", (VOCABULARY, hidden), 1.0)
    weights.add("head.weight", (VOCABULARY, hidden), 1.0)
    weights.add("norm.weight", (hidden,), 2 / hidden**0.5)
    _add_mixer(weights, "hc_head", hidden, 4, 1)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        for half in ("attn", "ffn"):
            _add_mixer(weights, f"{layer}.hc_{half}", hidden, 24, 3)
            weights.norm(f"{layer}.{half}_norm", hidden)
        _add_attention(weights, f"{layer}.attn", config, config["compress_ratios"][index])
        _add_experts(weights, f"{layer}.ffn", config, index < config["num_hash_layers"])
    weights.linear("mtp.0.e_proj", hidden, hidden, 1.0)  # stands for the draft blocks, which are skipped
    return dict(weights)


def _store_scaled(checkpoint, module, codes, scales, values):
    checkpoint.tensors[f"{module}.weight"] = codes
    checkpoint.tensors[f"{module}.scale"] = scales
    checkpoint.weights[f"{module}.weight"] = values


def _quantize(checkpoint, dialect):
    for name, weight in list(checkpoint.weights.items()):
        module = name.removesuffix(".weight")
        if re.search(_FP8, name):
            _store_scaled(checkpoint, module, *fp8(weight, (128, 128), torch.float8_e8m0fnu))
        elif ".experts." in name and dialect == "base":
            _store_scaled(checkpoint, module, *fp8(weight, (128, 128), torch.float32))
        elif ".experts." in name and dialect == "nvidia":
            checkpoint.store_modelopt(module, nvfp4(weight))
        elif ".experts." in name:
            packed = mxfp4(weight)
            scales = packed.scales.view(torch.float8_e8m0fnu)
            _store_scaled(checkpoint, module, packed.codes.view(torch.int8), scales, packed.values())
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    if dialect == "nvidia":
        layers = range(checkpoint.config["num_hidden_layers"])
        converted = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4"} for layer in layers}
        mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": converted}
        others = ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
        scheme |= mixed | {"moe_quant_algo": "NVFP4", "ignore": others}
        checkpoint.other_files["hf_quant_config.json"] = {"quantization": mixed | {"exclude_modules": others}}
    checkpoint.config |= {
        "expert_dtype": "fp8" if dialect == "base" else "fp4",
        "quantization_config": scheme,
    }


@one_thread()
def make_checkpoint(dialect="bf16", **config_changes):
    """`dialect` is one of DIALECTS, or "base", whose experts are FP8 too."""
    config = _CONFIG | config_changes
    weights = _make_weights(config)
    tensors = {
        name: weight.bfloat16() if weight.is_floating_point() and not re.search(_FLOAT32, name) else weight
        for name, weight in weights.items()
    }
    checkpoint = Checkpoint(config, weights, tensors)
    if dialect != "bf16":
        _quantize(checkpoint, dialect)
    return checkpoint


@one_thread()
def build_oracle(config, weights):
    """transformers translates the names itself."""
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    model, report = DeepseekV4ForCausalLM.from_pretrained(
        None,
        config=DeepseekV4Config.from_dict(settings),
        state_dict={name: weight.clone() for name, weight in weights.items()},
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    return model


def run_with_margins(oracle, tokens=TOKENS):
    """The logits, and by how many deviations each token's last chosen entry beats the first that is left out.

    The margin is 0 for a token that takes every entry. The indexed layer is the last, so a token that chooses
    otherwise changes no other's logits.
    """
    indexer, seen = oracle.model.layers[-1].self_attn.compressor.indexer, []
    with indexer.scorer.register_forward_hook(lambda _, __, scores: seen.append(scores[0])):
        logits = run_oracle(oracle, tokens=tokens)
    margins = torch.zeros(len(tokens))
    for position, scores in enumerate(seen[0]):
        visible = scores[: (position + 1) // 4].sort(descending=True).values
        if len(visible) > indexer.index_topk:
            margins[position] = (
                visible[indexer.index_topk - 1] - visible[indexer.index_topk]
            ) / visible.std()
    return logits, margins.numpy()


def round_rows(rows, rotated=64):
    """E4M3 under a power of two for each 64 elements, and bf16 for the rotated ones."""
    blocks = rows[..., :-rotated].float().unflatten(-1, (-1, 64))
    scales = 2.0 ** (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil()
    rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return torch.cat([rounded.flatten(-2), rows[..., -rotated:].bfloat16().float()], -1).to(rows.dtype)


def hadamard(vectors):
    matrix = torch.ones(1, 1)
    while len(matrix) < vectors.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return vectors.float() @ matrix / len(matrix) ** 0.5


def round_to_mxfp4(vectors):
    return mxfp4(vectors.flatten(0, -2)).values().reshape(vectors.shape)


@contextlib.contextmanager
def as_trained(rows=round_rows, index=lambda vectors: round_to_mxfp4(hadamard(vectors))):
    """Adds what transformers lacks: `rows` for attention's keys, and `index` for the indexer's operands."""
    attend, score = modeling.eager_attention_forward, modeling.DeepseekV4IndexerScorer.forward

    def rounding_attend(module, queries, keys, _, *others, **keywords):
        rounded = rows(keys)
        return attend(module, queries, rounded, rounded, *others, **keywords)

    def rounding_score(scorer, queries, keys, states):
        return score(scorer, index(queries), index(keys) if keys.numel() else keys, states)

    with (
        mock.patch.object(modeling, "eager_attention_forward", rounding_attend),
        mock.patch.object(modeling.DeepseekV4IndexerScorer, "forward", rounding_score),
    ):
        yield
