"""DeepSeek-V4's logits against transformers in float32, on the same dequantised weights."""

import contextlib
import functools

import numpy as np
import pytest

import checkpoints
from checkpoints import assert_agrees, decoding_errors, is_within_tolerance, position_errors, run_oracle
from checkpoints.deepseek_v4 import (
    CLEAR_MARGIN,
    DIALECTS,
    GPU_SIZES,
    SELECTING,
    TOKENS,
    as_trained,
    build_oracle,
    hadamard,
    make_checkpoint,
    round_to_mxfp4,
    run_with_margins,
)

# The reference is slow, and computes alike whatever the checkpoint, so it reads long prompts in just one.
RUNS = [*((device, dialect) for dialect in DIALECTS for device in ("cpu", "cuda")), ("reference", "deepseek")]
INDEXED_LAYER = {"num_hidden_layers": 1, "compress_ratios": (4,)}

# Neither the draft blocks' tensors nor a scheme that tells only a part is worth a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:nybble")


def load(folder, device="reference", **options):
    """With nothing rounded that transformers does not round, unless `options` say otherwise."""
    unrounded = {"kv_cache_dtype": "bf16", "activations": "bf16" if device == "cuda" else "auto"}
    return checkpoints.load(folder, device, **{"max_model_len": 512} | unrounded | options)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """(folder, transformers' model, its logits) for a device."""

    @functools.cache
    def write(dialect, **changes):
        checkpoint = make_checkpoint(dialect, **changes)
        oracle = build_oracle(checkpoint.config, checkpoint.weights)
        folder = checkpoint.write(tmp_path_factory.mktemp(dialect), shards=2)
        return folder, oracle, run_oracle(oracle, tokens=TOKENS)

    return lambda device, dialect, **changes: write(
        dialect, **(GPU_SIZES if device == "cuda" else {}) | changes
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_exactly_on_the_reference(written, dialect):
    folder, _, expected = written("reference", dialect)
    assert_agrees(load(folder).logits(TOKENS[:12]), expected[:12], "reference")


def test_fp8_experts(written, device):
    """The shared expert then has the others' format, and runs as one of them."""
    folder, _, expected = written(device, "base")
    for piece in (1, 40):
        logits = load(folder, device, max_num_batched_tokens=piece).logits(TOKENS[:40])
        assert_agrees(logits, expected[:40], device)


@pytest.mark.parametrize(("device", "dialect"), RUNS, indirect=["device"])
def test_whole_and_in_pieces(written, device, dialect):
    folder, _, expected = written(device, dialect)
    # Pieces of 67 end at every place within an entry of 4, and inside each entry of 128.
    for count, piece in [(len(TOKENS), len(TOKENS)), (len(TOKENS), 67), (30, 1), (30, 3)]:
        logits = load(folder, device, max_num_batched_tokens=piece).logits(TOKENS[:count])
        assert_agrees(logits, expected[:count], device)
        assert_agrees(logits[-44:], expected[:count][-44:], device)  # or those past 256 could hide


@pytest.mark.parametrize(("device", "dialect"), RUNS, indirect=["device"])
def test_decoded(written, device, dialect):
    """Two requests at once. One makes its first entries, and the other passes 256 tokens."""
    folder, oracle, _ = written(device, dialect)
    errors = decoding_errors(load(folder, device), oracle, [TOKENS[:2], TOKENS[2:250]])
    assert max(errors) <= 1e-4 if device == "reference" else is_within_tolerance(errors)


def test_unfused(written, fast_device):
    folder, _, expected = written(fast_device, "deepseek")
    assert_agrees(load(folder, fast_device, fuse=False).logits(TOKENS), expected, fast_device)


def test_the_published_window_and_sizes_of_heads(written, fast_device):
    folder, _, expected = written(fast_device, "bf16", sliding_window=128, **GPU_SIZES)
    assert_agrees(load(folder, fast_device).logits(TOKENS), expected, fast_device)


def test_a_token_may_be_hashed_to_one_expert_twice(tmp_path, device):
    """As in models whose experts were pruned, and in those that transformers has only just made."""
    checkpoint = make_checkpoint("deepseek", num_hidden_layers=1, **GPU_SIZES if device == "cuda" else {})
    checkpoint.tensors["layers.0.ffn.gate.tid2eid"] //= 4
    expected = run_oracle(build_oracle(checkpoint.config, checkpoint.weights), tokens=TOKENS[:70])
    for piece in (1, 70):
        llm = load(checkpoint.write(tmp_path), device, max_num_batched_tokens=piece)
        assert_agrees(llm.logits(TOKENS[:70]), expected, device)


@pytest.mark.parametrize("rounded", [False, True], ids=["unrounded", "as-trained"])
def test_selection(written, device, rounded):
    """Either choice at a near-tie is right, so a device that rounds is held to the tokens that have none."""
    # The FP8 rows of earlier layers would move the scores by more than the margin.
    folder, oracle, _ = written(device, "bf16", **SELECTING, **INDEXED_LAYER if rounded else {})
    with as_trained() if rounded else contextlib.nullcontext():
        expected, margins = run_with_margins(oracle)
    clear = margins > CLEAR_MARGIN
    assert clear.sum() >= 50
    for piece in (67, 1) if device == "cuda" else (67,):
        llm = load(folder, device, kv_cache_dtype="auto" if rounded else "bf16", max_num_batched_tokens=piece)
        logits = llm.logits(TOKENS)
        if device == "reference" and not rounded:
            assert_agrees(logits, expected, device)
        assert is_within_tolerance(position_errors(logits, expected)[clear])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_default_options_round_as_the_model_was_trained(written, fast_device, dialect):
    folder, oracle, _ = written(fast_device, dialect)
    llm = checkpoints.load(folder, fast_device, max_model_len=None)
    with as_trained():
        assert_agrees(llm.logits(TOKENS), run_oracle(oracle, tokens=TOKENS), fast_device)
        assert is_within_tolerance(decoding_errors(llm, oracle, [TOKENS[:2], TOKENS[2:250]]))


def test_the_reference_has_each_rounding_exactly(written):
    """The tolerance is too wide to show these. Most tokens match to the last bits, which needs them all."""
    folder, oracle, _ = written("reference", "bf16", **SELECTING, **INDEXED_LAYER)
    tokens = TOKENS[:200]
    logits = load(folder, kv_cache_dtype="auto").logits(tokens)

    def share_that_matches(**roundings):
        with as_trained(**roundings):
            return np.mean(position_errors(logits, run_oracle(oracle, tokens=tokens)) <= 1e-4)

    # Float32's own errors take a few values to the other side of a rounding step.
    assert share_that_matches() > 0.9
    assert share_that_matches(rows=lambda rows: rows) == 0
    assert share_that_matches(index=hadamard) < 0.7
    assert share_that_matches(index=round_to_mxfp4) < 0.7


@pytest.mark.parametrize("original_format", [True, False])
def test_what_transformers_saves(written, tmp_path, original_format):
    """It has other keys in the config, and in either format other names for tensors."""
    _, oracle, expected = written("reference", "bf16")
    oracle.save_pretrained(tmp_path, save_original_format=original_format)
    assert_agrees(load(tmp_path).logits(TOKENS[:12]), expected[:12], "reference")
    assert_agrees(load(tmp_path, "cpu").logits(TOKENS), expected, "cpu")
