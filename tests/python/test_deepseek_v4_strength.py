"""DeepSeek-V4's fixtures must fail an engine that drops a feature, and pass one that only rounds."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch

from checkpoints import is_within_tolerance, position_errors, run_oracle
from checkpoints.deepseek_v4 import (
    CLEAR_MARGIN,
    GPU_SIZES,
    SELECTING,
    TOKENS,
    build_oracle,
    make_checkpoint,
    modeling,
    run_with_margins,
)


@functools.cache
def fixture(**changes):
    checkpoint = make_checkpoint(**changes)
    oracle = build_oracle(checkpoint.config, checkpoint.weights)
    return oracle, run_oracle(oracle, tokens=TOKENS)


def changed(suffix, change):
    def spoil(oracle, _):
        tensors = [tensor for name, tensor in oracle.state_dict().items() if name.endswith(suffix)]
        assert tensors
        for tensor in tensors:
            tensor.copy_(change(tensor))

    return spoil


def with_attribute(suffix, name, value):
    def spoil(oracle, _):
        owners = [module for path, module in oracle.named_modules() if path.endswith(suffix)]
        assert owners
        for module in owners:
            assert hasattr(module, name)
            setattr(module, name, value)

    return spoil


def without_overlap(bias):
    """The first half of a ratio-4 compressor's gates is for the next entry."""
    return torch.cat([bias[:, : bias.shape[1] // 2] - 1e4, bias[:, bias.shape[1] // 2 :]], 1)


def without_inverse_rotation(_, patches):
    """Only the output is rotated as a transposed view of what attention gave."""
    attend, rotate, outputs = modeling.eager_attention_forward, modeling.apply_rotary_pos_emb, []

    def noting_attend(*arguments, **keywords):
        outputs.append(attend(*arguments, **keywords))
        return outputs[-1]

    def rotate_others(states, *angles):
        return (
            states if outputs and states.data_ptr() == outputs[-1][0].data_ptr() else rotate(states, *angles)
        )

    patches.enter_context(mock.patch.object(modeling, "eager_attention_forward", noting_attend))
    patches.enter_context(mock.patch.object(modeling, "apply_rotary_pos_emb", rotate_others))


def without_hash_table(oracle, _):
    """The layer chooses by its scores, as the others do."""
    experts = oracle.model.layers[0].mlp
    learned = modeling.DeepseekV4TopKRouter(oracle.config)
    learned.weight = experts.gate.weight
    experts.gate, experts.is_hash = learned, False


def with_one_rotation(oracle, _):
    for module in oracle.modules():
        if isinstance(module, modeling.DeepseekV4RotaryEmbedding):
            module.main_inv_freq = module.compress_inv_freq


def without_yarn(oracle, _):
    for module in oracle.modules():
        if isinstance(module, modeling.DeepseekV4RotaryEmbedding):
            module.compress_inv_freq, _ = module.compute_default_rope_parameters(
                oracle.config, layer_type="compress"
            )


MISTAKES = {
    "sinks": changed("sinks", lambda sinks: sinks - 1e4),
    "overlap": changed("2.self_attn.compressor.position_bias", without_overlap),
    "inverse rotation": without_inverse_rotation,
    "routed experts' clamp": with_attribute(".experts", "limit", 1e9),
    "shared expert's clamp": with_attribute("shared_experts", "limit", 1e9),
    "hash table": without_hash_table,
    "selection bias": changed("e_score_correction_bias", torch.zeros_like),
    "routing scale": with_attribute("mlp.gate", "routed_scaling_factor", 1.0),
    "position biases": changed("compressor.position_bias", torch.zeros_like),
    "heavily compressed entries": with_attribute("1.self_attn", "compressor", None),
    "queries' norm": with_attribute("self_attn", "q_b_norm", torch.nn.Identity()),
    "the window layer's own rotation": with_one_rotation,
    "yarn": without_yarn,
}
SELECTION_MISTAKES = {
    "selection": with_attribute("indexer", "index_topk", 512),
    "the indexer's overlap": changed("indexer.position_bias", without_overlap),
    "the indexer's head weights": changed("weights_proj.weight", torch.neg),
}


def errors_of(spoil, count=None, **changes):
    oracle, expected = fixture(**changes)
    spoiled = copy.deepcopy(oracle)
    with contextlib.ExitStack() as patches:
        spoil(spoiled, patches)
        return position_errors(run_oracle(spoiled, tokens=TOKENS[:count]), expected[:count])


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_dropped_feature_is_outside_the_tolerance(mistake):
    assert not is_within_tolerance(errors_of(MISTAKES[mistake]))


@pytest.mark.parametrize("mistake", SELECTION_MISTAKES)
def test_a_wrong_selection_is_outside_the_tolerance(mistake):
    _, margins = run_with_margins(fixture(**SELECTING)[0])
    assert not is_within_tolerance(
        errors_of(SELECTION_MISTAKES[mistake], **SELECTING)[margins > CLEAR_MARGIN]
    )


@pytest.mark.parametrize("mistake", list(MISTAKES)[:6])
def test_the_main_features_matter_at_a_gpus_sizes_too(mistake):
    assert not is_within_tolerance(errors_of(MISTAKES[mistake], 64, **GPU_SIZES))
