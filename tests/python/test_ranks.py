"""A model that is split among ranks gives what it gives on one device."""

import json

import numpy as np
import pytest

import nybble
from checkpoints import TOKENS, assert_agrees, deepseek_v4, load, make_checkpoint
from checkpoints.oracle import assert_small, reply_errors
from command_line import succeed
from drafters.comparing import record_drafts
from drafters.deepseek_v4_mtp import make_deepseek_v4_mtp
from drafters.eagle3 import TARGET_LAYERS, Eagle3
from drafters.qwen_mtp import make_qwen_mtp
from nybble import _options
from nybble._checkpoint import Checkpoint
from ranks import load_ranks, share_a_lone_gpu  # noqa: F401

EXPERT_PARALLEL = {"enable_expert_parallel": True}
# Nine blocks of 32 columns, so that no number of ranks gets equal shares.
WIDE = {"num_attention_heads": 8, "intermediate_size": 288, "moe_intermediate_size": 288}
HYBRID = WIDE | {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_key_head_dim": 64}
V4 = {"num_attention_heads": 8, "o_groups": 8, "moe_intermediate_size": 256}
# The checkpoint's family, dialect and changes; the engine's options; and the numbers of ranks.
CASES = {
    "copied KV heads": ("qwen3_moe", "modelopt", WIDE, {}, (2, 4, 8)),
    "whole experts": (
        "qwen3_moe",
        "compressed-mxfp4",
        WIDE | {"num_experts": 11},
        EXPERT_PARALLEL,
        (2, 4, 8),
    ),
    "biases and sinks": ("gpt_oss", "gpt-oss-mxfp4", WIDE, {}, (2, 4, 8)),
    "biases of whole experts": ("gpt_oss", "gpt-oss-mxfp4", {}, EXPERT_PARALLEL, (2, 4, 8)),
    "transposed experts": ("gpt_oss", "bf16", {}, {}, (3,)),
    "a tied head and uneven heads": ("llama", "fp32", {"mlp_bias": True}, {}, (2, 4)),
    "a head for each rank": ("llama", "bf16", WIDE | {"num_key_value_heads": 8, "head_dim": 64}, {}, (8,)),
    "uneven KV heads": ("qwen3", "fp16", {"num_attention_heads": 6, "num_key_value_heads": 3}, {}, (2,)),
    "quantised as it loads": (
        "granitemoe",
        "bf16",
        WIDE,
        {"quantize": "nvfp4", "quantize_head": "fp8"},
        (2, 4, 8),
    ),
    "unfused": ("qwen3", "bf16", WIDE, {"quantize": "mxfp4", "fuse": False}, (8,)),
    "a narrow shared expert": ("qwen3_5_moe", "modelopt-mixed", HYBRID, {}, (2, 4, 8)),
    "a folded shared expert": (
        "qwen3_5_moe",
        "bf16",
        {},
        {"quantize": "nvfp4", "quantize_attention": "nvfp4"},
        (2,),
    ),
    "grouped projections": ("qwen3_next", "bf16", HYBRID, EXPERT_PARALLEL, (2, 4, 8)),
    "blocks of FP8": ("qwen3_5", "block-fp8", HYBRID | {"intermediate_size": 608}, {}, (2, 4)),
    "DeepSeek-V4": ("deepseek_v4", "deepseek", V4 | deepseek_v4.SELECTING, {}, (2, 4, 8)),
    "heads that two ranks attend for": ("deepseek_v4", "bf16", V4 | {"num_attention_heads": 32}, {}, (3, 8)),
    "hashed whole experts": ("deepseek_v4", "nvidia", V4, EXPERT_PARALLEL, (2, 4, 8)),
}
V4_ON_GPUS = deepseek_v4.GPU_SIZES | {"num_attention_heads": 32, "o_groups": 2, "moe_intermediate_size": 256}


def write(tmp_path, name, device="reference"):
    family, dialect, changes, *_ = CASES[name]
    if family != "deepseek_v4":
        return make_checkpoint(family, dialect, **changes).write(tmp_path)
    return deepseek_v4.make_checkpoint(dialect, **(V4_ON_GPUS if device == "cuda" else changes)).write(
        tmp_path
    )


@pytest.mark.parametrize("name", CASES)
def test_every_sharding_gives_the_logits_of_one_device(tmp_path, name):
    *_, options, counts = CASES[name]
    # Rounding would turn a sum's last bits into whole steps.
    options = options | ({"kv_cache_dtype": "bf16"} if CASES[name][0] == "deepseek_v4" else {})
    folder = write(tmp_path, name)
    expected = load(folder, **options).logits(TOKENS)
    for ranks in counts:
        with load_ranks(folder, "reference", ranks, max_num_batched_tokens=48, **options) as llm:
            assert_agrees(llm.logits(TOKENS), expected, "reference")


@pytest.mark.parametrize("name", CASES)
def test_the_fast_kernels_take_each_share(tmp_path, name, fast_device):
    *_, options, counts = CASES[name]
    folder = write(tmp_path, name, fast_device)
    expected = load(folder, fast_device, **options).logits(TOKENS[:40])
    with load_ranks(folder, fast_device, 2 if fast_device == "cuda" else counts[-1], **options) as llm:
        assert_agrees(llm.logits(TOKENS[:40]), expected, fast_device)


# The bias decides the draws, which rounding then cannot change. Log-probabilities are the model's own.
STEERED = {"temperature": 1, "seed": 3, "logit_bias": {7: 100}, "logprobs": 20, "max_tokens": 12}


def assert_steps_give_the_logits_of(whole, split, prompts, device):
    errors = []
    for prompt, reply in zip(prompts, split.generate(prompts, **STEERED), strict=True):
        assert reply.token_ids == [7] * 12
        errors += reply_errors(reply, whole.logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :])
    assert np.isfinite(errors).all()
    assert_small(errors, device)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_requests_share_steps_state_and_the_leaders_draws(tmp_path, device, eager):
    """Only the leader knows the bias, so the others would draw other tokens."""
    folder = write(tmp_path, "a folded shared expert")
    options = {"enforce_eager": eager, "enable_prefix_caching": True, "max_num_batched_tokens": 40}
    prompts = [TOKENS[:3], TOKENS, TOKENS[:66]]
    with load_ranks(folder, device, 2, max_num_seqs=2, **options) as llm:
        assert_steps_give_the_logits_of(load(folder, device), llm, prompts, device)
        assert llm._generator.engine.statistics()["cached_prompt_tokens"] > 0


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_deepseek_v4_drafts_over_its_rounded_cache(tmp_path, device, eager):
    changes = V4_ON_GPUS if device == "cuda" else V4
    checkpoint, _ = make_deepseek_v4_mtp("deepseek", **changes | deepseek_v4.SELECTING)
    folder, prompts = checkpoint.write(tmp_path), [deepseek_v4.TOKENS[:130], TOKENS[:5]]
    config = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    options = {"max_model_len": 160, "max_num_seqs": 2}
    with load_ranks(folder, device, 2, speculative_config=config, enforce_eager=eager, **options) as llm:
        llm._generator.engine.warm_up()
        # Even on the reference, a rare value falls into the next code.
        assert_steps_give_the_logits_of(load(folder, device, **options), llm, prompts, "cpu")
        assert llm._generator.engine.statistics()["draft_tokens"] > 0


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("drafter", ["qwen", "eagle3", "deepseek"])
def test_drafters_are_split_too(tmp_path, drafter, ranks):
    config, options = {"method": "mtp"}, {"tensor_parallel_size": ranks}
    if drafter == "qwen":
        checkpoint, oracle = make_qwen_mtp("qwen3_5_moe", "modelopt-mixed", "stacked", **HYBRID)
        options |= EXPERT_PARALLEL
    elif drafter == "deepseek":
        checkpoint, oracle = make_deepseek_v4_mtp("deepseek", **V4)
        options["kv_cache_dtype"] = "bf16"
    else:
        checkpoint = make_checkpoint("qwen3", num_hidden_layers=TARGET_LAYERS, **WIDE)
        head = Eagle3(checkpoint, num_attention_heads=8, intermediate_size=288)
        oracle = head.oracle()
        config = {"method": "eagle3", "model": head.checkpoint("specforge").write(tmp_path / "head")}
    folder = checkpoint.write(tmp_path / "model")
    record_drafts(folder, "reference", config, oracle, **options).assert_agree("reference")


@pytest.mark.parametrize(
    ("family", "dialect", "changes", "ranks", "message"),
    [
        ("qwen3", "bf16", {}, 3, "3 cannot split model.layers.0.self_attn, which has 4 heads and 2 KV heads"),
        ("qwen3", "bf16", {}, 8, "use at most 2, or a multiple of that up to 4"),
        ("qwen3_moe", "bf16", {}, 4, "96 columns in blocks of 32; use at most 3, or enable_expert_parallel"),
        ("qwen3_5", "bf16", {}, 4, "linear_attn, which has 2 key heads; use at most 2"),
        (
            "qwen3_next",
            "block-fp8",
            {"moe_intermediate_size": 256},
            2,
            "out_proj.weight at column 192, but its fp8 scales are for blocks of 128",
        ),
        ("qwen3", "bf16", {}, 0, "tensor_parallel_size must be from 1 to 16, not 0"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(tmp_path, family, dialect, changes, ranks, message):
    with pytest.raises(nybble.Error, match=message):
        load(make_checkpoint(family, dialect, **changes).write(tmp_path), tensor_parallel_size=ranks)


def test_a_plan_refuses_blocks_of_fp8_that_loading_would(tmp_path):
    folder = make_checkpoint("qwen3_5", "block-fp8", **HYBRID | {"intermediate_size": 256}).write(tmp_path)
    with pytest.raises(nybble.Error, match="256 columns in blocks of 128; use at most 2"):
        nybble.plan(str(folder), "cpu", tensor_parallel_size=4)


def test_more_ranks_than_gpus_are_refused(tmp_path, monkeypatch):
    if (reason := nybble._core.why_unavailable("cuda")) is not None:
        pytest.skip(f"cuda is not available: {reason}")
    monkeypatch.delenv("NYBBLE_RANKS_SHARE_GPU", raising=False)
    with pytest.raises(nybble.Error, match="tensor_parallel_size is 16, but this process sees only"):
        load("qwen3-30b-a3b", "cuda", load_format="dummy", tensor_parallel_size=16)


def test_a_plan_has_each_ranks_memory_and_counts_the_link():
    whole = nybble.plan("gpt-oss-120b", "h100")
    plan = nybble.plan("gpt-oss-120b", "h100", tensor_parallel_size=4)
    weights = [rank["weight_bytes"] for rank in plan["ranks"]]
    # 2880 columns are 90 blocks: 23, 23, 22 and 22. Each rank also has the embedding and the routers.
    assert plan["weight_bytes"] == weights[0] == weights[1] > weights[2] == weights[3]
    assert 1 < sum(weights) / whole["weight_bytes"] < 1.08
    assert {rank["kv_bytes_per_token"] for rank in plan["ranks"]} == {whole["kv_bytes_per_token"] // 4}
    assert (whole["link"], whole["ranks"]) == (None, [])

    # A layer's two all-reduces, and the head's.
    first = plan["capacity"]["contexts"][0]
    step, floor = (1e6 / first[f"{kind}_tokens_per_second"] for kind in ("expected", "limit"))
    assert plan["link"].startswith("NVLink, at 10 µs")
    assert step > floor + (2 * 36 + 1) * 10
    assert nybble.plan("gpt-oss-120b", "rtx-5090", tensor_parallel_size=4)["link"].startswith("PCIe")


def test_a_plan_names_the_number_of_gpus_that_would_do():
    text = succeed("plan", "deepseek-v4-flash", "--device", "h100").stdout
    assert "--tensor-parallel-size 4 " in text
    text = succeed("plan", "deepseek-v4-flash", "--device", "h100", "--tensor-parallel-size", 4).stdout
    assert "yes, with requests of up to 1048576 tokens" in text
    assert "rates are estimates, for NVLink" in text


def test_a_model_that_does_not_fit_is_refused_with_the_gpus_that_would_do():
    """As before a download. On eight, each rank has too few heads to fill a GPU's block."""
    checkpoint = Checkpoint("deepseek-v4-flash", load_format="dummy")
    for device, ranks in (("h200", 2), ("rtx-5090", 8)):
        with pytest.raises(nybble.Error, match=f"^not enough memory on .*it would fit {ranks} such GPUs"):
            checkpoint._check_memory(_options.for_engine({"device": device}, only_to_plan=True))


def test_bench_times_one_share_alone(tmp_path, fast_device):
    folder = write(tmp_path, "whole experts")
    arguments = [
        "bench",
        "decode",
        folder,
        "--device",
        fast_device,
        "--context",
        8,
        "--max-tokens",
        4,
        "--json",
    ]
    whole = json.loads(succeed(*arguments).stdout)
    share = json.loads(succeed(*arguments, "--tensor-parallel-size", 4, "--enable-expert-parallel").stdout)
    assert share["tensor_parallel_size"] == 4
    assert share["bytes_per_token"] < 0.4 * whole["bytes_per_token"]
