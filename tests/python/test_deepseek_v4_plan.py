"""`nybble plan` for all 43 layers of DeepSeek-V4-Flash, against sizes worked out from its tensors' shapes."""

import functools
from collections import Counter

import pytest

import nybble
from nybble import _core
from nybble._plan import Planner
from test_plan import assert_sound

FLASH = "deepseek-v4-flash"
GIB = 2**30
TRUNK_BYTES = 145.3 * GIB
BYTES_A_TOKEN_READS = 11_218e6
# A row of 584 bytes for every 4 tokens in 21 layers and every 128 in 20, and an FP4 key of 68 for every 4.
CONTEXT_TOKEN_BYTES = 584 * (21 / 4 + 20 / 128) + 68 * 21 / 4
WHOLE_CONTEXT = 2**20
MTP = {"method": "mtp", "num_speculative_tokens": 2}


@functools.cache
def plan_for(gpu, model=FLASH, **options):
    """For `run`."""
    return Planner.open(model, gpu, **options).for_engine()


def calls(plan):
    counts = Counter()
    for row in plan["operations"]:
        counts[row["role"]] += row["calls"] * (row["tokens"][0] == 1)
    return counts


@pytest.mark.parametrize("gpu", _core.device_presets())
def test_every_gpu_has_kernels_and_the_right_sizes(gpu):
    plan = plan_for(gpu)
    assert_sound(plan)
    assert plan["runs"]
    assert not plan["unplanned"]
    assert plan["fits"] == (gpu in ("b200", "gb300"))
    assert plan["checkpoint_bytes"] == pytest.approx(TRUNK_BYTES, rel=0.001)
    assert plan["weight_bytes"] == pytest.approx(TRUNK_BYTES, rel=0.002)
    assert plan["bytes_per_decoded_token"] == pytest.approx(BYTES_A_TOKEN_READS, rel=0.002)
    assert plan["kv_cache_dtype"] == "fp8_e4m3"
    assert CONTEXT_TOKEN_BYTES <= plan["kv_bytes_per_token"] <= 1.1 * CONTEXT_TOKEN_BYTES
    assert not [warning for warning in plan["warnings"] if "falls back" in warning]


def test_each_layer_has_its_operations():
    in_every_layer = ["query_and_row", "queries", "cache_rows", "latent_attention", "output_groups"]
    in_every_layer += ["attention_output", "router", "gate_up", "down", "experts"]
    once = ["embedding", "mhc_pre", "mhc_post", "mhc_head", "head", "sample"]
    others = {"compressors": 41, "indexer": 21, "mhc_post_pre": 85}
    assert calls(plan_for("h100")) == dict.fromkeys(in_every_layer, 43) | dict.fromkeys(once, 1) | others


@pytest.mark.parametrize("gpu", ["h100", "rtx-pro-6000", "dgx-spark"])
def test_attention_runs_on_tensor_cores(gpu):
    rows = [row for row in plan_for(gpu)["operations"] if row["op"] in ("latent_attention", "select_entries")]
    assert rows
    assert all(row["precision"].startswith(("bf16 x bf16", "fp8 x fp8")) for row in rows)


@pytest.mark.parametrize(
    "options",
    [{"activations": "fp8"}, {"kv_cache_dtype": "bf16"}, {"quantize_head": "fp8"}],
    ids=str,
)
def test_mhcs_post_stays_fused_with_the_next_pre_under_other_options(options):
    counts = calls(plan_for("h100", num_hidden_layers=4, **options))
    assert [counts[role] for role in ("mhc_pre", "mhc_post_pre", "mhc_post")] == [1, 7, 1]


def test_a_prompts_memory_does_not_grow_with_the_square_of_its_length():
    def activation_bytes(tokens):
        options = {"max_model_len": tokens, "max_num_batched_tokens": tokens}
        return plan_for("gb300", num_hidden_layers=4, **options)["activation_bytes"]

    assert activation_bytes(1 << 17) <= 16 * activation_bytes(1 << 13)
    assert plan_for("gb300")["activation_bytes"] < GIB  # for the whole context, in the usual steps


def test_the_limit_counts_only_the_entries_that_the_indexer_chooses():
    context = 1 << 17
    plan = Planner.open(FLASH, "gb300", context=context).for_engine()
    rows = 43 * 128 + 21 * 512 + 20 * context / 128
    state_bytes = (
        plan["device"]["bytes_per_second"] / plan["capacity"]["contexts"][0]["limit_tokens_per_second"]
    )
    state_bytes -= plan["bytes_per_decoded_token"]
    assert state_bytes == pytest.approx(584 * rows + 68 * 21 * context / 4, rel=0.2)


@pytest.mark.parametrize(("gpu", "layers"), [("b200", 43), ("h100", 19)])
def test_run_and_serve_start_with_their_defaults_where_it_only_just_fits(gpu, layers):
    plan = nybble.plan(FLASH, gpu, num_hidden_layers=layers)
    assert min(plan["max_model_len"], plan["capacity"]["max_model_len"]) == WHOLE_CONTEXT
    assert plan["capacity"]["max_num_seqs"] >= 4


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "bf16"}, {"speculative_config": MTP}], ids=str)
def test_a_servers_long_steps_give_way_to_its_requests(options):
    capacity = Planner.open(FLASH, "b200", **options).capacity()
    assert capacity["max_model_len"] == WHOLE_CONTEXT
    assert capacity["max_num_seqs"] >= 32


def test_short_requests_leave_their_memory_to_more_windows():
    def users(length):
        return Planner.open(FLASH, "b200", max_model_len=length).capacity()["max_num_seqs"]

    assert users(4096) > 2 * users(WHOLE_CONTEXT)


def test_the_built_in_config_is_the_published_one(shared_dir):
    assert plan_for("h100", shared_dir / "configs" / "deepseek-ai--DeepSeek-V4-Flash") == plan_for("h100")


def test_nvidias_version_differs_only_in_its_experts(shared_dir):
    plan = nybble.plan(shared_dir / "configs" / "nvidia--DeepSeek-V4-Flash-NVFP4", "b200")
    formats = {
        row["role"]: row["problem"].split()[0] for row in plan["operations"] if row["op"] in ("linear", "moe")
    }
    plain = dict.fromkeys(["compressors", "router", "head"], "bf16")
    assert formats == dict.fromkeys(formats, "fp8") | plain | {"experts": "nvfp4"}
    expert_weights = 43 * 256 * 3 * 4096 * 2048
    assert plan["checkpoint_bytes"] == pytest.approx(TRUNK_BYTES + expert_weights / 32, rel=0.002)
    assert plan["capacity"]["max_model_len"] >= WHOLE_CONTEXT // 2  # in the 5 GiB that are left
