"""Experts in host memory give the bits that they give on the device."""

import numpy as np
import pytest

import nybble
from checkpoints import TOKENS, deepseek_v4, load, make_checkpoint
from command_line import refusal, succeed

NVFP4 = {"quantize": "nvfp4", "quantize_attention": "nvfp4"}
# The checkpoint's family and dialect, and the engine's options.
CASES = {
    "global scales": ("qwen3_moe", "modelopt", {}),
    "biases": ("gpt_oss", "gpt-oss-mxfp4", {}),
    "plain": ("granitemoe", "bf16", {}),
    "FP8": ("granitemoe", "bf16", {"quantize": "fp8"}),
    "a shared expert apart": ("qwen3_5_moe", "modelopt-mixed", {}),
    "a folded shared expert": ("qwen3_5_moe", "bf16", NVFP4),
    "hashed routing": ("deepseek_v4", "deepseek", {}),
    "two ranks": ("gpt_oss", "gpt-oss-mxfp4", {"tensor_parallel_size": 2}),
    "whole experts": (
        "qwen3_5_moe",
        "bf16",
        NVFP4 | {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    ),
}


def write(tmp_path, family, dialect):
    if family == "deepseek_v4":
        return deepseek_v4.make_checkpoint(dialect).write(tmp_path)
    return make_checkpoint(family, dialect).write(tmp_path)


def results(folder, **options):
    with load(folder, "cpu", max_num_batched_tokens=16, **options) as llm:
        reply = llm.generate(TOKENS[:5], max_tokens=12, temperature=1, seed=1, logprobs=0, ignore_eos=True)
        return llm.logits(TOKENS[:40]), [token.logprob for token in reply.logprobs]


@pytest.mark.parametrize("name", CASES)
def test_the_smallest_cache_gives_the_resident_bits(tmp_path, name):
    family, dialect, options = CASES[name]
    folder = write(tmp_path, family, dialect)
    offloading = options | {"offload_experts": True}
    whole = nybble.plan(folder, "cpu", expert_cache_size=1 << 20, **offloading)["offload"]
    assert whole["layers"] > 1
    logits, logprobs = results(folder, expert_cache_size=whole["experts"] // whole["layers"], **offloading)
    expected_logits, expected_logprobs = results(folder, **options)
    np.testing.assert_array_equal(logits, expected_logits)
    assert logprobs == expected_logprobs


def test_the_commands_take_the_options(tmp_path):
    folder = write(tmp_path, "qwen3_moe", "modelopt")
    plan = succeed("plan", folder, "--device", "cpu", "--offload-experts", "--expert-cache-size", "9").stdout
    assert "with 9 cached" in " ".join(plan.split())
    assert "offload_experts is not supported" in refusal(
        "plan", folder, "--device", "h100", "--offload-experts"
    )
