"""The Qwen hybrids with their MTP heads."""

import re

import torch

from checkpoints import Checkpoint, build_oracle, make_checkpoint
from checkpoints.families import Weights, fuse_experts, is_projection, make_config, make_weights
from checkpoints.quantizers import nvfp4

from .comparing import Oracle

_SPARE_LAYER = 4  # Weights are seeded by their names, and no tiny model has this one.


def _make_head(family, config_changes):
    config = make_config(
        family,
        **config_changes
        | {"num_hidden_layers": _SPARE_LAYER + 1, "layer_types": ["full_attention"] * (_SPARE_LAYER + 1)},
    )
    spare, hidden = f"model.layers.{_SPARE_LAYER}.", config["hidden_size"]
    weights = Weights(
        (name.replace(spare, "mtp.layers.0."), weight)
        for name, weight in make_weights(config).items()
        if spare in name
    )
    weights.linear("mtp.fc", hidden, 2 * hidden, 1.0)
    # These are stored minus one.
    weights.add("mtp.pre_fc_norm_embedding.weight", (hidden,), 0.3)
    weights.add("mtp.pre_fc_norm_hidden.weight", (hidden,), 0.3)
    weights.add("mtp.norm.weight", (hidden,), 2 / hidden**0.5, mean=-1.0)
    return Checkpoint(config, dict(weights), {name: weight.bfloat16() for name, weight in weights.items()})


def make_qwen_mtp(family, dialect, layout, **config_changes):
    """A checkpoint and its oracle. The head's `layout` is apart, stacked, block-fp8 or nvfp4."""
    checkpoint, head = make_checkpoint(family, dialect, **config_changes), _make_head(family, config_changes)
    for module in [name.removesuffix(".weight") for name in head.weights if is_projection(name)]:
        if layout == "block-fp8":
            head.store_fp8(module, (128, 128), "weight_scale_inv")
        elif layout == "nvfp4":
            head.store_compressed(module, nvfp4(head.weights[f"{module}.weight"]))
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if "mtp." not in name}
    checkpoint.tensors |= (
        fuse_experts(head.tensors, interleaved=False) if layout == "stacked" else head.tensors
    )
    return checkpoint, _make_oracle(checkpoint, head)


def _make_oracle(checkpoint, head):
    """The head's layer and norm are a transformers model of one layer."""
    target = build_oracle(checkpoint.config, checkpoint.weights)
    weights = {re.sub(r"^mtp\.", "model.", name): weight for name, weight in head.weights.items()}
    fc, *norms = (
        weights.pop(f"model.{name}.weight") for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    )
    shared = {
        "model.embed_tokens.weight": target.model.embed_tokens.weight,
        "lm_head.weight": target.lm_head.weight,
    }
    model = build_oracle(
        head.config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, weights | shared
    )

    def run(states, tokens):
        normed = [
            torch.nn.functional.rms_norm(values, weight.shape, 1 + weight, head.config["rms_norm_eps"])
            for values, weight in zip([model.model.embed_tokens(tokens), states], norms, strict=True)
        ]
        state = model.model(
            inputs_embeds=(torch.cat(normed, -1) @ fc.T)[None], use_cache=False
        ).last_hidden_state[0, -1]
        return model.lm_head(state), state

    return Oracle(lambda tokens: target.model(tokens[None], use_cache=False).last_hidden_state[0], run)
