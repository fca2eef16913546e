"""The parity fixtures must fail an engine that drops a feature, and pass one that only rounds."""

import pytest
import torch

from checkpoints import (
    build_oracle,
    is_within_tolerance,
    make_checkpoint,
    position_errors,
    run_oracle,
)
from test_parity import EVERY_DIALECT, MAIN_DIALECTS, VARIANTS

PLAIN_ROPE = {"rope_type": "default"}


def configured(**changes):
    return lambda checkpoint: build_oracle(checkpoint.config | changes, checkpoint.weights)


def rope_configured(**changes):
    return lambda checkpoint: configured(rope_scaling=checkpoint.config["rope_scaling"] | changes)(checkpoint)


def filled(suffix, value):
    def build(checkpoint):
        changed = {
            name: torch.full_like(weight, value)
            for name, weight in checkpoint.weights.items()
            if name.endswith(suffix)
        }
        assert changed
        return build_oracle(checkpoint.config, checkpoint.weights | changed)

    return build


def with_attribute(name, value):
    def build(checkpoint):
        oracle = build_oracle(checkpoint.config, checkpoint.weights)
        owners = [module for module in oracle.modules() if hasattr(module, name)]
        assert owners
        for module in owners:
            setattr(module, name, value)
        return oracle

    return build


def borrowing_global_scale(borrower, lender):
    def build(checkpoint):
        weights = dict(checkpoint.weights)
        for name in weights:
            if name.endswith(f"{borrower}.weight"):
                own, lent = (
                    checkpoint.tensors[f"{name}_scale_2".replace(borrower, key)] for key in (borrower, lender)
                )
                weights[name] = weights[name] * lent / own
        return build_oracle(checkpoint.config, weights)

    return build


MISTAKES = {
    "clamp": ("gpt_oss", with_attribute("limit", 1e9)),
    "sinks": ("gpt_oss", filled("sinks", -1e9)),
    "window": ("gpt_oss", configured(sliding_window=1000)),
    "window one short": ("gpt_oss", configured(sliding_window=9)),
    "window one long": ("gpt_oss", configured(sliding_window=11)),
    "yarn": ("gpt_oss", configured(rope_scaling=PLAIN_ROPE)),
    "yarn magnitude": ("gpt_oss", rope_configured(attention_factor=1.0)),
    "yarn bounds rounded": ("gpt_oss", rope_configured(truncate=True)),
    **{
        f"{module} bias": ("gpt_oss", filled(f"{module}.bias", 0))
        for module in ("q_proj", "k_proj", "v_proj", "o_proj", "router", "gate_proj", "up_proj", "down_proj")
    },
    "llama3 rope": ("llama", configured(rope_scaling=PLAIN_ROPE)),
    "query norm": ("qwen3", with_attribute("q_norm", torch.nn.Identity())),
    "key norm": ("qwen3_moe", with_attribute("k_norm", torch.nn.Identity())),
    "query norm weights": ("qwen3_moe", filled("q_norm.weight", 1)),
    "key norm weights": ("qwen3", filled("k_norm.weight", 1)),
    "renormalising": ("qwen3_moe", configured(norm_topk_prob=False)),
    "global scale of up": ("qwen3_moe", borrowing_global_scale("up_proj", "gate_proj")),
    "global scale of v": ("qwen3_moe", borrowing_global_scale("v_proj", "q_proj")),
    "attention multiplier": ("granitemoe", configured(attention_multiplier=0.125)),
    **{
        key: ("granitemoe", configured(**{key: 1.0}))
        for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling")
    },
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_dropped_feature_is_outside_the_tolerance(mistake):
    family, build = MISTAKES[mistake]
    checkpoint = make_checkpoint(family, dict(MAIN_DIALECTS)[family])
    errors = position_errors(run_oracle(build(checkpoint)), checkpoint.expected_logits())
    assert not is_within_tolerance(errors)


def assert_bfloat16_passes_with_room(checkpoint):
    """This rounds more than a GPU back end does: the weights and the residual stream too."""
    oracle = build_oracle(checkpoint.config, checkpoint.weights)
    expected = run_oracle(oracle)
    for parameter in oracle.parameters():  # but not the RoPE frequencies, which are a buffer
        parameter.data = parameter.data.bfloat16()
    assert is_within_tolerance(position_errors(run_oracle(oracle), expected), share=0.5)


@pytest.mark.parametrize(
    ("family", "dialect"), [case for case in EVERY_DIALECT if case[1] not in ("fp16", "fp32")]
)
def test_rounding_alone_is_well_inside_the_tolerance(family, dialect):
    assert_bfloat16_passes_with_room(make_checkpoint(family, dialect))


@pytest.mark.parametrize("variant", VARIANTS)
def test_rounding_alone_is_well_inside_the_tolerance_in_variants(variant):
    family, changes = VARIANTS[variant]
    assert_bfloat16_passes_with_room(make_checkpoint(family, dict(MAIN_DIALECTS)[family], **changes))
