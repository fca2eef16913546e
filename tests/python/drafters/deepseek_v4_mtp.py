"""DeepSeek-V4 with its MTP block."""

import re

import torch

from checkpoints import deepseek_v4
from checkpoints.families import Weights

from .comparing import Oracle

_SPARE_LAYER = 3  # Weights are seeded by their names, and the tiny model has no such layer.


def make_deepseek_v4_mtp(dialect, **config_changes):
    """A checkpoint and its oracle. NVIDIA's files leave the block as DeepSeek stores it."""
    checkpoint = deepseek_v4.make_checkpoint(dialect, **config_changes)
    longer = config_changes | {"num_hidden_layers": _SPARE_LAYER + 1}
    spare = deepseek_v4.make_checkpoint("bf16" if dialect == "bf16" else "deepseek", **longer)
    hidden, own = checkpoint.config["hidden_size"], Weights()
    own.linear("mtp.0.e_proj", hidden, hidden, 0.6)
    own.linear("mtp.0.h_proj", hidden, hidden, 0.9)
    own.norm("mtp.0.enorm", hidden)
    own.norm("mtp.0.hnorm", hidden)
    own.add("mtp.0.norm.weight", (hidden,), 2 / hidden**0.5)
    own.add("mtp.0.hc_head_fn", (4, 4 * hidden), (4 * hidden) ** -0.5)
    own.add("mtp.0.hc_head_base", (4,), 0.7)
    own.add("mtp.0.hc_head_scale", (1,), 0.15, mean=0.6)

    def renamed(tensors):
        prefix = f"layers.{_SPARE_LAYER}."
        return {name.replace(prefix, "mtp.0."): tensor for name, tensor in tensors.items() if prefix in name}

    trunk = {name: weight for name, weight in checkpoint.weights.items() if not name.startswith("mtp.")}
    checkpoint.weights = trunk | renamed(spare.weights) | own
    checkpoint.tensors.pop("mtp.0.e_proj.scale", None)
    checkpoint.tensors |= renamed(spare.tensors) | own
    if dialect != "bf16":
        for module in ("mtp.0.e_proj", "mtp.0.h_proj"):
            checkpoint.store_fp8(module, (128, 128), "scale")
    return checkpoint, _make_oracle(checkpoint.config, trunk, checkpoint.weights)


def _make_oracle(config, trunk, weights):
    """The block, its collapse and its norm are a transformers model of one layer, which is handed streams."""
    target = deepseek_v4.build_oracle(config, trunk)
    block = {
        name.removeprefix("mtp.0."): weight for name, weight in weights.items() if name.startswith("mtp.")
    }
    inputs = {name: block.pop(f"{name}.weight") for name in ("enorm", "e_proj", "hnorm", "h_proj")}
    block = {re.sub(r"^(?!norm|hc_head)", "layers.0.", name): weight for name, weight in block.items()}
    model = deepseek_v4.build_oracle(
        config | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0},
        block | {name: trunk[name] for name in ("embed.weight", "head.weight")},
    )

    def project(values, norm, projection):
        normed = torch.nn.functional.rms_norm(
            values, inputs[norm].shape, inputs[norm], config["rms_norm_eps"]
        )
        return normed @ inputs[projection].T

    def run(states, tokens):
        from_tokens = project(trunk["embed.weight"][tokens], "enorm", "e_proj")
        streams = from_tokens[:, None] + project(states, "hnorm", "h_proj")
        with model.model.layers[0].register_forward_pre_hook(lambda *_: (streams[None],)):
            logits, last_streams = _run(model, tokens)
        return logits[-1], last_streams[-1]

    return Oracle(lambda tokens: _run(target, tokens)[1], run)


def _run(model, tokens):
    """The logits, and the streams before their collapse."""
    seen = []
    with model.model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        return model(tokens[None]).logits[0], seen[0]
