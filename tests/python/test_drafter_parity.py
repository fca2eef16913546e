"""Each drafter's logits, as the engine makes them while it generates, against torch in float32."""

import functools
import itertools

import numpy as np
import pytest

from checkpoints import TOKENS, VOCABULARY, load, make_checkpoint
from checkpoints.deepseek_v4 import GPU_SIZES, as_trained
from checkpoints.exports import save
from drafters.comparing import record_drafts
from drafters.deepseek_v4_mtp import make_deepseek_v4_mtp
from drafters.eagle3 import TARGET_LAYERS, Eagle3
from drafters.qwen_mtp import make_qwen_mtp

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nybble")

MTP = {"method": "mtp"}
# The family, its checkpoint's dialect, and its head's layout.
QWEN_HEADS = {
    "Qwen3.5": ("qwen3_5_moe", "bf16", "apart"),
    "NVIDIA's Qwen3.6": ("qwen3_5_moe", "modelopt-mixed", "stacked"),
    "FP8": ("qwen3_next", "block-fp8", "block-fp8"),
    "dense": ("qwen3_5", "compressed-nvfp4", "nvfp4"),
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 7,
}
# The model's family, and the head's dialect and arguments.
EAGLE3_HEADS = {
    "SpecForge": ("gpt_oss", "specforge", {}),
    "EAGLE 3.1": ("qwen3_moe", "specforge", {"switches": ["fc_norm", "norm_output"]}),
    "ModelOpt": (
        "llama",
        "modelopt",
        {
            "boundaries": (2, 4, TARGET_LAYERS),
            "switches": ["norm_before_fc"],
            "own": [],
            "rope_scaling": LLAMA3_ROPE,
        },
    ),
    "speculators": (
        "qwen3",
        "speculators",
        {"switches": ["norm_before_residual"], "own": ["lm_head", "embed_tokens"], "model_type": "qwen3"},
    ),
    "four states and a window": (
        "granitemoe",
        "speculators",
        {
            "boundaries": (0, 2, 5, TARGET_LAYERS),
            "switches": ["norm_before_fc", "fc_norm"],
            "own": ["lm_head", "embed_tokens"],
            "hidden_size": 128,
            "attention_bias": True,
            "layer_types": ["sliding_attention"],
            "sliding_window": 6,
        },
    ),
    "the final state": ("qwen3", "modelopt", {"boundaries": ()}),
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    @functools.cache
    def write(name):
        checkpoint, oracle = make_qwen_mtp(*QWEN_HEADS[name])
        return checkpoint.write(tmp_path_factory.mktemp("qwen")), oracle

    return write


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    """(the model's folder, the speculative config, the oracle)"""

    @functools.cache
    def write(name):
        family, dialect, arguments = EAGLE3_HEADS[name]
        windows = {"layer_types": ["sliding_attention", "full_attention"] * 3} if family == "gpt_oss" else {}
        target = make_checkpoint(family, num_hidden_layers=TARGET_LAYERS, **windows)
        head, folder = Eagle3(target, **arguments), tmp_path_factory.mktemp("eagle3")
        config = {"method": "eagle3", "model": str(head.checkpoint(dialect).write(folder / "head"))}
        return target.write(folder / "model"), config, head.oracle()

    return write


@pytest.mark.parametrize("name", QWEN_HEADS)
def test_qwen_mtp(qwen, device, name):
    folder, oracle = qwen(name)
    record_drafts(folder, device, MTP, oracle).assert_agree(device)


@pytest.fixture(scope="module")
def deepseek_v4(tmp_path_factory):
    @functools.cache
    def write(dialect, device):
        # This router's weights are nearly even, so an expert swapped at a near-tie spoils a draft and those
        # after it. Devices that round take every expert, and the reference checks the choice.
        changes = {} if device == "reference" else {"n_routed_experts": 4, "num_experts_per_tok": 4}
        checkpoint, oracle = make_deepseek_v4_mtp(
            dialect, **changes | (GPU_SIZES if device == "cuda" else {})
        )
        return checkpoint.write(tmp_path_factory.mktemp(dialect)), oracle

    return write


def test_deepseek_v4_mtp(deepseek_v4, device):
    """With the cache's rounding off, as in transformers."""
    folder, oracle = deepseek_v4("deepseek", device)
    record_drafts(folder, device, MTP, oracle, kv_cache_dtype="bf16").assert_agree(device)


def test_deepseek_v4_mtp_rounds_as_it_was_trained(deepseek_v4, device):
    folder, oracle = deepseek_v4("nvidia", device)
    with as_trained():
        drafts = record_drafts(folder, device, MTP, oracle)
    if device == "reference":  # It is not exact, as a rare value falls into the next code.
        unrounded = record_drafts(folder, device, MTP, oracle, max_tokens=3)
        assert np.median(drafts.errors()) < 0.1 * np.median(unrounded.errors())
    else:
        drafts.assert_agree(device)


@pytest.mark.parametrize("name", EAGLE3_HEADS)
def test_eagle3(eagle3, device, name):
    folder, config, oracle = eagle3(name)
    record_drafts(folder, device, config, oracle).assert_agree(device)


@pytest.mark.parametrize("wrong", range(4))
def test_deepseek_v4_rolls_back_an_mtp_draft_with_an_error_at_any_index(deepseek_v4, wrong):
    """The first draft is of positions 125 to 128. Position 127 completes an entry of each compressor.

    The noise alone decides so hot a reply, so the head errs only at a token that is banned: it sees no bans.
    """
    folder, prompt, longest = deepseek_v4("deepseek", "cpu")[0], (TOKENS * 2)[:124], 4
    config = MTP | {"num_speculative_tokens": longest, "adaptive": False}
    plain, drafting = (
        load(folder, "cpu", max_model_len=256, speculative_config=each) for each in (None, config)
    )
    sampling = {"temperature": 1e5, "seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}
    banned = plain.generate(prompt, **sampling).token_ids[1 + wrong]
    bans = {"stop_token_ids": [banned], "min_tokens": sampling["max_tokens"]}
    engine = drafting._generator.engine
    engine.record_drafts(True)
    actual, expected = (llm.generate(prompt, **sampling, **bans) for llm in (drafting, plain))
    assert actual.token_ids == expected.token_ids
    np.testing.assert_allclose(
        *([token.logprob for token in reply.logprobs] for reply in (actual, expected)), atol=1e-4
    )

    # The head's next draft starts after the corrected token, as if the rejected ones had never run.
    second = engine.take_drafts()[longest : 2 * longest]
    assert second[0]["position"] == len(prompt) + wrong + 2
    drafting.generate(prompt + actual.token_ids[: 1 + wrong], **sampling, **bans)
    for record, cold in zip(second, engine.take_drafts()[:longest], strict=True):
        np.testing.assert_allclose(record["logits"], cold["logits"], atol=1e-3)


def _first_draft(llm, prompt):
    """Its logits, and how much of the prompt was cached."""
    engine = llm._generator.engine
    engine.record_drafts(True)
    before = engine.statistics()["cached_prompt_tokens"]
    llm.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
    return engine.take_drafts()[0]["logits"], engine.statistics()["cached_prompt_tokens"] - before


@pytest.mark.parametrize(("name", "page"), [("DeepSeek-V4", 128), ("four states and a window", 16)])
def test_a_prefix_hit_brings_a_drafters_window(deepseek_v4, eagle3, name, page):
    """The drafter's last row of a page took the token after the page."""
    folder, config = (deepseek_v4("deepseek", "cpu")[0], MTP) if page == 128 else eagle3(name)[:2]
    config = config | {"num_speculative_tokens": 1, "adaptive": False}
    cold, warm = (
        load(folder, "cpu", max_model_len=256, speculative_config=config, enable_prefix_caching=caches)
        for caches in (False, True)
    )
    text = list(itertools.islice(itertools.cycle(TOKENS), page + 2))
    _first_draft(warm, text)
    for shared, cached in [(page + 1, page), (page, 0)]:
        prompt = [*text[:shared], (text[shared] + 1) % VOCABULARY, text[0]]
        logits, hit = _first_draft(warm, prompt)
        assert hit == cached
        np.testing.assert_allclose(logits, _first_draft(cold, prompt)[0], atol=1e-2)


def test_unfused(eagle3, fast_device):
    folder, config, oracle = eagle3("SpecForge")
    record_drafts(folder, fast_device, config, oracle, fuse=False).assert_agree(fast_device)


def test_a_quantised_drafter_stays_close_and_leaves_the_model_alone(qwen, fast_device):
    folder, oracle = qwen("Qwen3.5")
    errors = record_drafts(folder, fast_device, MTP | {"quantization": "auto"}, oracle).errors()
    # One FP8 product is off by about 0.03.
    assert 0.03 < np.median(errors) < 0.15
    # With so few sequences, both heads take as many rows at a time, and so the same kernel.
    drafting = load(
        folder, fast_device, speculative_config=MTP | {"num_speculative_tokens": 2}, max_num_seqs=8
    )
    np.testing.assert_array_equal(drafting.logits(TOKENS), load(folder, fast_device).logits(TOKENS))


def test_an_export_keeps_its_mtp_head(qwen, tmp_path):
    folder, oracle = qwen("Qwen3.5")
    save(folder, tmp_path / "export", "fp8", head="fp8")
    saved = record_drafts(tmp_path / "export", "cpu", MTP, oracle)
    as_loaded = record_drafts(folder, "cpu", MTP, oracle, quantize="fp8", quantize_head="fp8")
    np.testing.assert_array_equal(saved.errors(), as_loaded.errors())
    assert np.median(saved.errors()) < 0.25
