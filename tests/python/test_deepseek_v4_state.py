"""However the engine comes by DeepSeek-V4's state, a request gets what it gets from a cold start."""

import functools
import itertools

import numpy as np
import pytest

from checkpoints import is_within_tolerance, load
from checkpoints.deepseek_v4 import GPU_SIZES, SELECTING, TOKENS, make_checkpoint
from nybble import _options

# The biases decide the draws, which rounding then cannot change. Log-probabilities are the model's own.
SAMPLING = {"temperature": 1, "seed": 3, "logit_bias": dict.fromkeys([7, 8], 100), "logprobs": 0}
REPLY = 24
LOGIT_DEVIATION = 2  # of the fixture
# A request's reply completes an entry of each kind.
PROMPTS = [TOKENS[:245], TOKENS[50:300], TOKENS[100:220]]


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    """With the published window, which shares its pages with the inputs of entries of 128 tokens.

    The CPU rounds alike in steps of any size, so there the index keys can decide what a token reads.
    A GPU does not, so its model has no near-ties: it takes every entry, and hashes every layer.
    """

    @functools.cache
    def write(device):
        changes = GPU_SIZES | {"num_hash_layers": 3} if device == "cuda" else SELECTING
        checkpoint = make_checkpoint(sliding_window=128, **changes)
        return checkpoint.write(tmp_path_factory.mktemp("v4"))

    return write


@pytest.fixture
def start(folder_for, fast_device):
    return functools.partial(load, folder_for(fast_device), fast_device, max_model_len=384)


@pytest.fixture(scope="module")
def cold_reply(folder_for):
    @functools.cache
    def generate(device, prompt):
        llm = load(folder_for(device), device, max_model_len=384, max_num_batched_tokens=384)
        return llm.generate(list(prompt), max_tokens=REPLY, **SAMPLING)

    return generate


@pytest.fixture
def check(cold_reply, fast_device):
    """Holds an engine's replies against cold ones, and gives its statistics."""

    def run(llm, prompts):
        differences = []
        for prompt, actual in zip(prompts, llm.generate(prompts, max_tokens=REPLY, **SAMPLING), strict=True):
            expected = cold_reply(fast_device, tuple(prompt))
            assert actual.token_ids == expected.token_ids
            pairs = zip(actual.logprobs, expected.logprobs, strict=True)
            differences += [abs(ours.logprob - cold.logprob) for ours, cold in pairs]
        # A GPU's kernels round differently for each size of step, so it has the tolerance of logits.
        errors = np.array(differences) / LOGIT_DEVIATION
        assert is_within_tolerance(errors) if fast_device == "cuda" else errors.max() < 5e-4
        return llm._generator.engine.statistics()

    return run


def test_prompts_in_chunks_beside_other_requests(start, check):
    check(start(max_num_batched_tokens=37), PROMPTS)


def test_preemption(start, check, monkeypatch):
    for_engine = _options.for_engine
    # Pages of 128 tokens: enough for the prompts, and not for the replies.
    monkeypatch.setattr(
        _options, "for_engine", lambda given: for_engine(given | {"num_gpu_blocks_override": 5})
    )
    llm = start(max_num_batched_tokens=1024)
    monkeypatch.undo()
    assert check(llm, PROMPTS)["preemptions"] > 0


def test_prefix_hits(start, check):
    llm = start(enable_prefix_caching=True)
    assert check(llm, [TOKENS[:270]])["cached_prompt_tokens"] == 0
    assert check(llm, [TOKENS[:257] + TOKENS[:2]])["cached_prompt_tokens"] == 256
    assert check(llm, [TOKENS[:130] + TOKENS[:2]])["cached_prompt_tokens"] == 256 + 128


def test_a_prefix_that_the_same_step_computes(start, check):
    llm = start(enable_prefix_caching=True, max_num_batched_tokens=384)
    assert check(llm, [TOKENS[:245], TOKENS[:130] + TOKENS[:2]])["cached_prompt_tokens"] == 128


def test_rejected_drafts(start, check):
    lookup = {"method": "ngram", "num_speculative_tokens": 6, "prompt_lookup_min": 1}
    statistics = check(start(speculative_config=lookup), PROMPTS)
    assert 0 < sum(statistics["accepted_tokens"]) < statistics["draft_tokens"]


def test_a_draft_may_be_rejected_at_any_index(start, fast_device):
    """The noise alone decides so hot a reply. So a prompt can hold its drafts, each with one wrong token."""
    longest, length = 5, 245
    sampling = {"temperature": 1e5, "seed": 1, "max_tokens": REPLY, "ignore_eos": True, "logprobs": 0}
    if fast_device == "cuda":  # FP8 would turn the last bits, in which its kernels differ, into whole steps.
        start = functools.partial(start, kv_cache_dtype="bf16")
    plain = start()
    reply = plain.generate(TOKENS[:length], **sampling).token_ids
    filler = [token for token in TOKENS if token not in reply]
    lookup = {"num_speculative_tokens": longest, "prompt_lookup_max": 1}
    for right in range(longest + 1):
        drafts = [[*reply[first : first + 1 + right], filler[0]] for first in range(0, REPLY, 1 + right)]
        prompt = [*filler, *filler, *itertools.chain(*drafts)][-length:]
        llm = start(speculative_config=lookup)
        actual, expected = llm.generate(prompt, **sampling), plain.generate(prompt, **sampling)
        assert actual.token_ids == expected.token_ids == reply
        assert [token.logprob for token in actual.logprobs] == pytest.approx(
            [token.logprob for token in expected.logprobs], abs=0.1 if fast_device == "cuda" else 1e-3
        )
        accepted = llm._generator.engine.statistics()["accepted_tokens"]
        assert [count > 1 for count in accepted] == [place < right for place in range(longest)]
