"""Experts in host memory give the bits that they give on the device."""

import json
import re

import numpy as np
import pytest

import nybble
from checkpoints import TOKENS, deepseek_v4, load, make_checkpoint
from command_line import succeed
from nybble import _options
from nybble._checkpoint import Checkpoint
from ranks import share_a_lone_gpu  # noqa: F401
from text_files import write_json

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


def write(tmp_path, family, dialect, device="cpu"):
    if family == "deepseek_v4":
        sizes = deepseek_v4.GPU_SIZES if device == "cuda" else {}
        return deepseek_v4.make_checkpoint(dialect, **sizes).write(tmp_path)
    return make_checkpoint(family, dialect).write(tmp_path)


def results(folder, device, **options):
    with load(folder, device, max_num_batched_tokens=16, **options) as llm:
        reply = llm.generate(TOKENS[:5], max_tokens=12, temperature=1, seed=1, logprobs=0, ignore_eos=True)
        return llm.logits(TOKENS[:40]), [token.logprob for token in reply.logprobs]


@pytest.mark.parametrize("name", CASES)
def test_the_smallest_cache_gives_the_resident_bits(tmp_path, name, fast_device):
    family, dialect, options = CASES[name]
    folder = write(tmp_path, family, dialect, fast_device)
    offloading = options | {"offload_experts": True}
    whole = nybble.plan(folder, "cpu", expert_cache_size=1 << 20, **offloading)["offload"]
    assert whole["layers"] > 1
    logits, logprobs = results(
        folder, fast_device, expert_cache_size=whole["experts"] // whole["layers"], **offloading
    )
    expected_logits, expected_logprobs = results(folder, fast_device, **options)
    np.testing.assert_array_equal(logits, expected_logits)
    assert logprobs == expected_logprobs


def test_a_long_prompt_whose_experts_are_fetched_ahead_gives_the_resident_bits(tmp_path, fast_device):
    checkpoint = make_checkpoint("qwen3_moe", "modelopt", max_position_embeddings=1024, num_hidden_layers=4)
    folder, prompt = checkpoint.write(tmp_path), (list(TOKENS) * 20)[:600]
    options = {"max_model_len": 1024, "max_num_batched_tokens": 600}
    expected = load(folder, fast_device, **options).logits(prompt)
    with load(folder, fast_device, offload_experts=True, expert_cache_size=20, **options) as llm:
        np.testing.assert_array_equal(llm.logits(prompt), expected)


def test_the_commands_take_the_options(tmp_path):
    folder = write(tmp_path, "qwen3_moe", "modelopt")
    plan = succeed("plan", folder, "--device", "cpu", "--offload-experts", "--expert-cache-size", "9").stdout
    assert "with 9 cached" in " ".join(plan.split())
    options = ["--device", "cpu", "--offload-experts", "--expert-cache-size", "8", "--context", "8"]
    timing = json.loads(succeed("bench", "decode", folder, *options, "--json").stdout)["offload"]
    assert 0 < timing["hit_rate"] < 1
    assert timing["missed_bytes_per_step"] > 0


@pytest.mark.parametrize(("model", "device"), [("deepseek-v4-flash", "h100"), ("gpt-oss-120b", "rtx-4090")])
def test_a_model_that_does_not_fit_is_told_of_offloading(model, device):
    assert re.search(r"--offload-experts +\d+\n", succeed("plan", model, "--device", device).stdout)
    with pytest.raises(nybble.Error, match=r"^not enough memory on .*; offload_experts would run it"):
        Checkpoint(model, load_format="dummy")._check_memory(
            _options.for_engine({"device": device}, only_to_plan=True)
        )
    plan = nybble.plan(model, device, offload_experts=True)
    assert plan["fits"]
    # The link is some tens of times slower than the GPU's own memory.
    assert 5 < plan["capacity"]["contexts"][0]["expected_tokens_per_second"] < 60


@pytest.mark.parametrize("sized", [{}, {"expert_cache_size": 256}])
def test_experts_that_the_host_cannot_hold_are_planned_but_not_loaded(tmp_path, sized):
    folder = write(tmp_path, "qwen3_moe", "modelopt")
    config = json.loads((folder / "config.json").read_text())
    sizes = {"hidden_size": 16384, "moe_intermediate_size": 16384, "num_hidden_layers": 64}
    experts = {name: 256 for name in ("num_experts", "num_local_experts") if name in config}
    write_json(folder / "config.json", config | sizes | experts | {"layer_types": None})
    options = {"device": "cpu", "offload_experts": True, **sized}
    plan = nybble.plan(folder, **options)
    assert plan["fits"] is False
    assert plan["memory_note"].startswith("not enough host memory for ")
    assert plan["offload"]["host_bytes"] > 1 << 42
    with pytest.raises(nybble.Error, match=r"^not enough host memory for .* layers need "):
        nybble.LLM(folder, load_format="dummy", **options)


def test_a_dense_model_is_not_told_of_offloading(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_attention_heads": 64}
    write_json(tmp_path / "config.json", config | sizes | {"max_position_embeddings": 4096})
    with pytest.raises(nybble.Error, match=r"^not enough memory on ") as refused:
        Checkpoint(tmp_path, load_format="dummy")._check_memory(
            _options.for_engine({"device": "t4"}, only_to_plan=True)
        )
    assert "offload" not in str(refused.value)
