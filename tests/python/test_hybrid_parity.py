"""The Qwen hybrids' logits against transformers in float32, on the same dequantised weights."""

import functools

import numpy as np
import pytest
import torch
import transformers

from checkpoints import (
    HYBRIDS,
    TOKENS,
    assert_agrees,
    build_oracle,
    decoding_errors,
    is_within_tolerance,
    load,
    make_checkpoint,
    position_errors,
    run_oracle,
)
from checkpoints.hybrid_dialects import DIALECTS

EVERY_DIALECT = [
    (family, dialect)
    for family in HYBRIDS
    for dialect in DIALECTS
    if (family, dialect) != ("qwen3_next", "bf16-text")  # It has no other form.
]
# The reference is slow, and computes alike whatever the checkpoint, so it reads long prompts in just one.
RUNS = [
    *((device, *case) for case in EVERY_DIALECT for device in ("cpu", "cuda")),
    ("reference", "qwen3_5", "bf16"),
]
LONG = TOKENS + TOKENS[::-1]  # more than two of a GPU's chunks of 64
AFTER_65 = [65, 66, 67, 130, 131, 132]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "tied head": ("qwen3_5", {"tie_word_embeddings": True}),
    "one value head to a key head": ("qwen3_5", {"linear_num_value_heads": 2, "linear_key_head_dim": 128}),
    "no attention": ("qwen3_5_moe", {"full_attention_interval": 4}),
    "attention first": ("qwen3_5_moe", {"layer_types": ["full_attention", "linear_attention"]}),
    "yarn and biases": ("qwen3_next", {"rope_scaling": YARN, "attention_bias": True}),
    "dense first layer": ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False}),
}

# Neither the tensors that text does not need nor the names in a scheme are worth a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:nybble")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """(folder, transformers' model, its logits), made once for all devices."""

    @functools.cache
    def write(family, dialect, variant=None):
        changes = VARIANTS[variant][1] if variant else {}
        if (family, dialect) == ("qwen3_5_moe", "all-fp8"):
            # A GPU needs b's rows, which have several FP8 scales each, in multiples of 8.
            changes = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
        checkpoint = make_checkpoint(family, dialect, **changes)
        oracle = build_oracle(checkpoint.config, checkpoint.weights)
        return checkpoint.write(tmp_path_factory.mktemp(family), shards=2), oracle, run_oracle(oracle)

    return write


@pytest.mark.parametrize(("family", "dialect"), EVERY_DIALECT)
def test_exactly_on_the_reference(written, family, dialect):
    folder, _, expected = written(family, dialect)
    assert_agrees(load(folder, max_num_batched_tokens=16).logits(TOKENS[:18]), expected[:18], "reference")


@pytest.mark.parametrize(("device", "family", "dialect"), RUNS, indirect=["device"])
def test_whole_and_in_pieces(written, device, family, dialect):
    folder, oracle, _ = written(family, dialect)
    expected = run_oracle(oracle, tokens=LONG)

    def read(count, piece):
        logits = load(folder, device, max_model_len=256, max_num_batched_tokens=piece).logits(LONG[:count])
        assert_agrees(logits, expected[:count], device)
        return logits

    read(len(LONG), len(LONG))
    # These are too few to fail the whole, and they alone need the last inputs of the piece before.
    assert np.median(position_errors(read(len(LONG), 65), expected)[AFTER_65]) <= 0.04
    for piece in (1, 2, 3):  # shorter than the convolution
        read(10 if device == "reference" else 40, piece)


@pytest.mark.parametrize(("device", "family", "dialect"), RUNS, indirect=["device"])
def test_decoded(written, device, family, dialect):
    """Two requests at once."""
    folder, oracle, _ = written(family, dialect)
    errors = decoding_errors(load(folder, device), oracle, [TOKENS[:2], TOKENS[2:21]])
    assert max(errors) <= 1e-4 if device == "reference" else is_within_tolerance(errors)


@pytest.mark.parametrize("family", HYBRIDS)
def test_unfused(written, fast_device, family):
    folder, _, expected = written(family, "modelopt-mixed")
    assert_agrees(load(folder, fast_device, fuse=False).logits(TOKENS), expected, fast_device)


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variant(written, device, variant):
    folder, _, expected = written(VARIANTS[variant][0], "bf16", variant)
    count = 16 if device == "reference" else len(TOKENS)
    assert_agrees(
        load(folder, device, max_num_batched_tokens=65).logits(TOKENS[:count]), expected[:count], device
    )


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    ("family", "loader"),
    [
        *((family, "AutoModelForCausalLM") for family in HYBRIDS),
        ("qwen3_5", "AutoModelForImageTextToText"),
        ("qwen3_5_moe", "AutoModelForImageTextToText"),
    ],
)
def test_what_transformers_loads_and_saves(written, tmp_path, family, loader, original_format):
    """Which also shows that the fixtures' files are what it expects."""
    folder, _, expected = written(family, "bf16")
    model, report = getattr(transformers, loader).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert_agrees(run_oracle(model), expected, "reference")
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert_agrees(load(tmp_path).logits(TOKENS[:8]), expected[:8], "reference")
