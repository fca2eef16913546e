"""What the GPU's own trace shows of a whole model's step, against `nybble.plan`."""

import collections
import functools
import re

import pytest

import nybble
from torch_layers import gpu_launches, on_cuda

OPTIONS = {"max_model_len": 2048}
# The device functions that each kernel launches exactly once.
FUNCTIONS = {
    "embedding": ["embedding"],
    "add_norm": ["add_norm"],
    "rope": ["rope"],
    "sample": ["summarize_chunk", "finish_row"],
    "attention_decode": ["decode_attention"],
    "attention_rope_decode": ["decode_attention"],
    "attention_prefill": ["prefill_attention"],
    "attention_short_prompt": ["decode_attention"],  # With no context.
    "attention_warpgroups": ["warpgroup_attention"],
    "linear_boxed": ["boxed_linear"],
    "linear_pipelined": ["pipeline"],
    "linear_pipelined_fp8": ["quantize_input", "pipeline in fp8"],
    "linear_norm_strip": ["norm_strip"],
    "linear_norm_spread": ["spread_linear"],
    "linear_spread": ["spread_linear"],
    "linear_split": ["pipeline", "add_parts"],
    "moe_direct": ["direct_gate_up", "direct_down"],
    "moe_spread": ["spread_gate_up", "spread_down"],
    "moe_streamed": ["streamed_gate_up", "streamed_down", "combine"],
    "moe_pipelined": ["pipeline", "combine"],
    "moe_pipelined_fp8": ["quantize_input", "pipeline in fp8", "combine"],
    **{f"linear_strip_{tokens}": [f"strip_linear {tokens}"] for tokens in (1, 8)},
    **{f"linear_bundle_{tokens}": [f"bundle_linear {tokens}"] for tokens in (16, 32)},
    **{f"linear_tiled_{tokens}": [f"tiled_linear {tokens}"] for tokens in (16, 64)},
    **{f"linear_native_{tokens}": ["quantize", f"native_product {tokens}"] for tokens in (16, 64)},
    **{
        f"moe_grouped_{tokens}": [f"grouped_product {tokens}"] * 2 + ["combine"] for tokens in (8, 16, 32, 64)
    },
    **{
        f"moe_native_{tokens}": ["quantize", f"native_product {tokens}"] * 2 + ["combine"]
        for tokens in (16, 64)
    },
}
# A kernel launches these or not, by its token count.
HELPERS = {"count", "place", "merge_few", "merge_many", "merge_columns"}
TILED = {"strip_linear", "bundle_linear", "tiled_linear", "grouped_product", "native_product"}


def function_of(traced):
    name = re.search(r"(\w+)_kernel\b", traced)[1]
    if name == "pipeline" and re.search("LookupTiles|StoredFp8Tiles", traced):
        return "pipeline in fp8"
    return name + " " + re.search(r"(\d+)>\(", traced)[1] if name in TILED else name


def token_counts(role, tokens, most):
    """Of a role's calls in a step. Logits come as many rows at a time as were planned, and the last alone."""
    if role not in ("final_norm", "head"):
        return [tokens]
    return [min(most, tokens - 1 - first) for first in range(0, tokens - 1, most)] + [1]


def planned_functions(plan, tokens):
    """Only a decode step samples."""
    idle = {"rope", "prompt_attention"} if tokens == 1 else {"rope_attention", "sample"}
    rows = [row for row in plan["operations"] if row["role"] not in {"decode_attention", *idle}]
    most = {row["role"]: row["tokens"][1] for row in rows}
    functions = collections.Counter()
    for row in rows:
        for count in token_counts(row["role"], tokens, most[row["role"]]):
            if row["tokens"][0] <= count <= row["tokens"][1]:
                functions.update(FUNCTIONS[row["kernel"].removeprefix("cuda_")] * row["calls"])
                if "after add_norm" in row["problem"] and "_norm_" not in row["kernel"]:
                    functions["add_norm"] += row["calls"]
                if row["role"] == "rope_attention" and row["kernel"] != "cuda_attention_rope_decode":
                    functions["rope"] += row["calls"]
    return functions


@on_cuda
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3-30b-a3b", {}),
        ("gpt-oss-20b", {}),
        ("gpt-oss-20b", {"activations": "fp8", "quantize": "fp8"}),
        ("gpt-oss-20b", {"kernels": {"moe": "cuda_moe_grouped_16", "linear": "cuda_linear_tiled_64"}}),
    ],
)
def test_the_kernels_launched_are_the_kernels_planned(device, model, options):
    if "activations" in options and not any(
        "wgmma" in name for name in nybble.plan(model, device)["device"]["features"]
    ):
        pytest.skip("FP8 activations need a Hopper GPU")
    plan = nybble.plan(model, device, **OPTIONS, **options)
    if not plan["fits"]:
        pytest.skip(plan["memory_note"])
    llm = nybble.LLM(model, device=device, load_format="dummy", **OPTIONS, **options)
    differences = {}
    for tokens in (1, 2, 8, 9, 33, 200, 1100):
        run = functools.partial(llm.generate, max_tokens=1) if tokens == 1 else llm.logits  # One is a graph.
        traced = gpu_launches(functools.partial(run, list(range(tokens))))
        launched = [function_of(name) for name in traced if not name.startswith("Mem")]
        counts = collections.Counter(name for name in launched if name not in HELPERS)
        counts.subtract(planned_functions(plan, tokens))
        differences |= {(tokens, name): count for name, count in counts.items() if count}
    assert not differences, f"launches beyond the plan, by tokens and function: {differences}"
