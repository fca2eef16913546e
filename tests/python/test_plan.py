"""`nybble.plan`, over every GPU preset."""

import itertools
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nybble
from command_line import refusal, succeed
from nybble import _core
from nybble._plan import Planner
from serving import serve
from text_files import write_json

GPUS = _core.device_presets()
SMALLER_TWINS = ("a100-40gb", "l4", "rtx-5060-ti", "rtx-5080")  # with the kernels of another preset
MODELS = ["qwen3-30b-a3b", "gpt-oss-20b"]
MOE_KERNELS = [
    "cuda_moe_direct",
    "cuda_moe_grouped_64",
    "cuda_moe_pipelined",
    "cuda_moe_pipelined_fp8",
    "cuda_moe_native_64",
]
SNAPSHOT = Path(__file__).with_name("plans.txt")


def ranges_by_problem(plan):
    return itertools.groupby(plan["operations"], lambda row: (row["role"], row["problem"]))


def assert_sound(plan):
    last_served = {}
    for (role, _), rows in ranges_by_problem(plan):
        ranges = list(rows)
        # A role may have a problem of its own for one token.
        covered = 1 if last_served.get(role) == 1 and ranges[0]["tokens"][0] == 2 else 0
        last_served[role] = ranges[-1]["tokens"][1]
        for row in ranges:
            assert row["tokens"][0] == covered + 1
            covered = row["tokens"][1]
            assert row["shared_memory_bytes"] <= plan["device"]["shared_memory_per_block"]
            assert all(rejected["reasons"] for rejected in row["rejected"])
            if "pipelined" in row["kernel"] or row["kernel"] == "cuda_linear_split":
                assert "warpgroup products (wgmma)" in plan["device"]["features"]
            if "native" in row["kernel"]:
                assert "native FP4 products (block-scaled mma.sync)" in plan["device"]["features"]


def choices(model, gpu):
    """A line for each product and attention: every kernel, with the last token count that it serves."""
    for (role, problem), ranges in ranges_by_problem(nybble.plan(model, gpu)):
        rows = [row for row in ranges if row["op"] in ("linear", "moe", "attention")]
        if rows:
            name = f"windowed {role}" if "window" in problem else role
            kernels = (f"{row['kernel'].split('_', 2)[2]} {row['tokens'][1]}" for row in rows)
            yield f"{model} {gpu} {name}: {', '.join(kernels)}\n"


def test_the_main_models_keep_their_plans():
    """After a deliberate change, running this file rewrites the snapshot."""
    assert snapshot() == SNAPSHOT.read_text()


def snapshot():
    gpus = ("t4", "a100", "rtx-4090", "h100", "b200", "rtx-5090")
    return "".join(line for model in MODELS for gpu in gpus for line in choices(model, gpu))


@pytest.mark.parametrize("device", ["cpu", *(gpu for gpu in GPUS if gpu not in SMALLER_TWINS)])
def test_every_published_config_gets_a_plan(shared_dir, device):
    folders = [path.parent for path in (shared_dir / "configs").glob("*/config.json")]
    assert folders
    for folder in folders:
        assert_sound(Planner.open(folder, device).for_engine())


@settings(max_examples=150)
@given(
    model=st.sampled_from(MODELS),
    gpu=st.sampled_from(GPUS),
    cuda=st.sampled_from([None, "12.0", "12.8"]),
    built_for=st.sampled_from([None, "80", "80;90"]),
    activations=st.sampled_from(["auto", "bf16", "fp8", "fp4"]),
    fuse=st.booleans(),
    kernel=st.sampled_from([None, *MOE_KERNELS]),
)
@example(
    model="gpt-oss-20b", gpu="rtx-5090", cuda=None, built_for="80", activations="fp8", fuse=False, kernel=None
)
def test_an_option_is_honoured_or_refused(model, gpu, cuda, built_for, activations, fuse, kernel):
    options = {"cuda": cuda, "built_for": built_for, "activations": activations, "fuse": fuse}
    try:
        plan = Planner.open(model, gpu, kernels={"moe": kernel} if kernel else None, **options).for_engine()
    except nybble.Error as error:
        causes = [kernel, f"{activations.upper()} activations", gpu == "t4" and "not compiled in"]
        assert any(cause and cause in str(error) for cause in causes)
        return
    assert_sound(plan)
    assert len({row["problem"] for row in plan["operations"] if row["role"] == "qkv"}) == (1 if fuse else 2)
    chosen = {row["kernel"] for row in plan["operations"] if row["op"] == "moe"}
    if kernel:
        assert chosen == {kernel}
    quantizes = any(row["precision"].startswith(("fp8", "nvfp4", "mxfp4")) for row in plan["operations"])
    if activations == "bf16":
        assert not quantizes
    elif activations != "auto":
        assert quantizes


def test_the_function_and_the_command_agree():
    printed = succeed(
        "plan", "gpt-oss-20b", "--device", "b200", "--cuda", "12.8", "--built-for", "100", "--json"
    )
    assert json.loads(printed.stdout) == nybble.plan("gpt-oss-20b", "b200", cuda="12.8", built_for="100")


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt-oss-120b", {"gpu_memory_utilization": 0.84, "max_model_len": 131072}),
        ("gpt-oss-20b", {"gpu_memory_utilization": 0.17}),
        ("qwen3.6-35b-a3b", {"gpu_memory_utilization": 0.3}),
        ("qwen3-30b-a3b", {"max_model_len": 1024}),
        ("deepseek-v4-flash", {"tensor_parallel_size": 4}),
    ],
)
def test_a_lone_prompts_long_step_gives_way_where_memory_is_short(model, options):
    planner = Planner.open(model, "h100", **options)
    plan = planner.for_engine()
    assert plan["fits"]
    assert plan == planner.changed(max_num_batched_tokens=2048).for_engine()


def test_a_long_step_has_no_more_rows_of_logits():
    plan = Planner.open("qwen3-30b-a3b", "h100", max_num_seqs=4096).for_engine()
    most = {row["role"]: row["tokens"][1] for row in plan["operations"]}
    assert (most["experts"], most["head"]) == (8192, 2048)


def test_the_verdict_follows_the_memory():
    planner = Planner.open("gpt-oss-120b", "h100")
    roomy, tight, none = (planner.changed(device=gpu).for_engine() for gpu in ("h200", "h100", "rtx-5090"))
    assert (roomy["fits"], roomy["max_model_len"], roomy["memory_note"]) == (True, 131072, None)
    assert tight["fits"]
    assert (none["fits"], none["max_model_len"]) == (False, 0)
    assert "not enough memory" in none["memory_note"]
    cut = planner.changed(gpu_memory_utilization=0.8).for_engine()
    assert 0 < cut["max_model_len"] < 131072
    assert not nybble.plan("gpt-oss-120b", "h100", gpu_memory_utilization=0.8, max_model_len=131072)["fits"]


@pytest.mark.parametrize(
    ("model", "context", "measured"),
    [
        ("qwen3-30b-a3b", 1024, 695),
        ("qwen3-30b-a3b", 32768, 394),
        ("qwen3.6-35b-a3b", 1024, 658),
        ("gpt-oss-20b", 1024, 658),
    ],
)
def test_the_costs_predict_what_an_h100_was_measured_at(model, context, measured):
    (row,) = nybble.plan(model, "h100", context=context)["capacity"]["contexts"]
    assert row["expected_tokens_per_second"] == pytest.approx(measured, rel=0.15)
    assert row["expected_tokens_per_second"] < row["limit_tokens_per_second"]


def test_users_are_bound_by_the_cache_and_by_serves_sequences():
    plan = nybble.plan("qwen3-30b-a3b", "h100")
    capacity = plan["capacity"]
    assert [row["tokens"] for row in capacity["contexts"]] == [1024, 8192, 32768, 40960]
    room = 0.9 * capacity["free_bytes"] - plan["weight_bytes"]
    assert capacity["kv_cache_tokens"] == pytest.approx(room / (96 << 10), rel=0.03)
    assert all(
        row["requests"] == capacity["kv_cache_tokens"] // row["tokens"] for row in capacity["contexts"]
    )
    for memory, users in ((None, 1024), (64, 256)):
        short = nybble.plan("qwen3-30b-a3b", "h100", memory=memory, context=100)["capacity"]
        assert [row["requests"] for row in short["contexts"]] == [users]


def test_users_leave_room_for_a_step_in_a_pool_that_windows_share():
    def capacity(**question):
        return nybble.plan("gpt-oss-20b", "rtx-5060-ti", **question)["capacity"]

    longest = capacity()["max_model_len"]
    for share, users in ((1, 1), (0.52, 1), (0.48, 2)):
        assert [row["requests"] for row in capacity(context=int(share * longest))["contexts"]] == [users]


def test_the_capacity_is_the_servers(chat_model):
    planned = nybble.plan(chat_model, "cpu")["capacity"]
    with serve(chat_model, "--device", "cpu") as server:
        assert server.json("/plan")["capacity"] == planned | {"free_bytes": None}


def test_a_gpus_name_is_taken_as_people_write_it():
    assert nybble.plan("gpt-oss-20b", "RTX 5060 Ti") == nybble.plan("gpt-oss-20b", "rtx-5060-ti")
    assert nybble.plan("gpt-oss-20b", "CPU")["device"]["backend"] == "cpu"


def test_a_context_past_the_given_length_needs_only_a_longer_one():
    printed = succeed("plan", "gpt-oss-20b", "--device=h100", "--max-model-len=4096", "--context=8192").stdout
    assert "not at 8192 tokens, but with requests of up to 4096" in printed
    assert re.findall(r"^(--\S.*?) {2,}(\d+) *$", printed, re.MULTILINE) == [("--max-model-len 8192", "8192")]


def test_the_answer_comes_first_and_each_remedy_holds():
    printed = succeed("plan", "gpt-oss-20b", "--device", "L4", "--memory", "16GB").stdout
    assert printed.index("Fits") < printed.index("Users at once") < printed.index("Operation")
    rows = re.findall(r"^(--\S.*?) {2,}(\d+) *$", printed, re.MULTILINE)
    assert rows[0][0] == "--gpu-memory-utilization 0.97"
    assert ("--device l4", "131072") in rows
    for flags, length in rows:
        options = {flag[2:].replace("-", "_"): value for flag, value in re.findall(r"(--\S+) (\S+)", flags)}
        if "tensor_parallel_size" in options:
            options = {
                "device": "l4",
                "memory": 16,
                "tensor_parallel_size": int(options["tensor_parallel_size"]),
            }
        elif "device" not in options:
            options |= {"device": "l4", "memory": 16, "gpu_memory_utilization": 0.97}
        assert nybble.plan("gpt-oss-20b", **options)["capacity"]["max_model_len"] == int(length)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"memory": 0}, "memory is in GiB"),
        ({"memory": math.nan}, "memory is in GiB"),
        ({"memory": 24 << 30}, "memory is in GiB"),
        ({"context": 0}, "context must be from 1 to 131072"),
        ({"context": 131073}, "context must be from 1 to 131072"),
    ],
)
def test_an_impossible_question_is_refused(options, complaint):
    with pytest.raises(nybble.Error, match=complaint):
        nybble.plan("gpt-oss-20b", "h100", **options)


def test_windows_are_shown_for_each_sequence_and_only_where_there_are_some():
    windowed, plain = (
        succeed("plan", model, "--device", "h100").stdout for model in ("gpt-oss-20b", "qwen3-30b-a3b")
    )
    assert "24.0 KiB a token, and 3.4 MiB a sequence in sliding windows\n" in windowed
    assert "96.0 KiB a token\n" in plain


def test_the_limit_is_the_bandwidth_over_a_tokens_weights():
    assert nybble.plan("gpt-oss-20b", "h100")["limit_tokens_per_second"] == pytest.approx(
        3352e9 / 3708e6, 0.01
    )


@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan])
def test_a_number_that_is_not_finite_matters_only_in_a_field_that_is_used(chat_model, number):
    def outcome():
        llm = nybble.LLM(chat_model, device="cpu")
        return nybble.plan(chat_model, "h100"), llm.generate("a", max_tokens=4, temperature=0).token_ids

    path = chat_model / "config.json"
    config, expected = json.loads(path.read_text()), outcome()
    write_json(path, config | {"time_step_limit": [0.0, number]})
    assert outcome() == expected
    write_json(path, config | {"rms_norm_eps": number})
    with pytest.raises(nybble.Error, match=f"config.json: rms_norm_eps must be .* is {json.dumps(number)}$"):
        outcome()


def test_a_slow_fallback_is_named_once_with_its_cause(chat_model):
    path = chat_model / "config.json"
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32, "num_experts_per_tok": 8}
    write_json(path, json.loads(path.read_text()) | sizes)
    assert nybble.plan(chat_model, "h100", quantize="nvfp4")["warnings"] == []
    scheme = {"quant_algo": "NVFP4", "exclude_modules": ["down_proj"]}
    write_json(chat_model / "hf_quant_config.json", {"quantization": scheme})
    (warning,) = nybble.plan(chat_model, "h100")["warnings"]
    assert re.search(
        "falls back on cuda_moe_grouped.* as cuda_moe_pipelined, which needs .* one format", warning
    )
    assert nybble.plan(chat_model, "h100", kernels={"moe": "cuda_moe_grouped_8"})["warnings"] == []


def test_a_narrow_product_carries_the_norm_only_for_several_tokens():
    plan = nybble.plan("qwen3.6-35b-a3b", "h100")
    rows = [row for row in plan["operations"] if row["role"] in ("delta_input", "delta_gates")]
    for tokens, carrier in ((1, "delta_input"), (2, "delta_gates")):
        used = [row for row in rows if row["tokens"][0] <= tokens <= row["tokens"][1]]
        assert [(row["role"] == carrier, "add_norm" in row["problem"]) for row in used] == [
            (True, True),
            (False, False),
        ]
    unfused = nybble.plan("qwen3.6-35b-a3b", "h100", fuse=False)
    assert plan["bytes_per_decoded_token"] == pytest.approx(unfused["bytes_per_decoded_token"], rel=1e-3)


def test_a_kernel_for_fewer_tokens_is_no_loss_at_more():
    assert nybble.plan("qwen3-30b-a3b", "h200", tensor_parallel_size=4)["warnings"] == []


@pytest.mark.parametrize("gpu", GPUS)
def test_a_gpus_own_limits_are_not_fallbacks(gpu):
    plan = nybble.plan("gpt-oss-20b", gpu)
    assert not any("falls back" in warning for warning in plan["warnings"])
    assert any("not been tested" in warning for warning in plan["warnings"]) == (gpu not in ("h100", "h200"))


def test_turing_is_called_slow():
    plan = nybble.plan("gpt-oss-20b", "t4")
    assert sum("slow fallback" in warning for warning in plan["warnings"]) == 1
    assert all(
        "slow" in row["precision"]
        for row in plan["operations"]
        if row["op"] in ("linear", "moe", "attention")
    )


def test_explain_gives_each_rejection_and_its_remedy():
    result = succeed("plan", "gpt-oss-20b", "--device", "h100", "--built-for", "80", "--explain")
    remedy = "build with CUDAARCHS=90a"
    assert (
        f"cuda_moe_pipelined: needs warpgroup products (wgmma) (not compiled in: {remedy})" in result.stdout
    )
    assert "cuda_moe_grouped_64: can run, but is estimated at" in result.stdout
    assert result.stderr.count(remedy) == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--device dgx-spark --built-for 90a", "not compiled in; build with CUDAARCHS=121"),
        ("--device t4 --cuda 12.0", "CUDAARCHS=75 and CUDA 12.2"),
        ("--device cuda --cuda 12.8", "GPU preset"),
        ("--device h100 --cuda twelve", "a version such as 12.8"),
    ],
)
def test_a_build_that_cannot_serve_is_refused(arguments, complaint):
    assert complaint in refusal("plan", "gpt-oss-20b", *arguments.split())


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("plan gpt-oss-20b --device cpu --activations bf16", "bf16 activations need a GPU"),
        ("plan gpt-oss-20b --device h200 --activations fp4", "which NVIDIA H200 lacks"),
        ("plan gpt-oss-20b --device h100 --kernel silu_and_mul=cuda_silu_and_mul", "no such operation"),
        ("run gpt-oss-20b --load-format dummy --device cpu --activations bf16 -p a", "need a GPU"),
        ("bench decode --device cpu --activations bf16", "need a GPU"),
        ("bench moe --no-fuse", "no unfused form"),
        ("bench mhc --no-fuse", "times both forms"),
        ("bench quantize --activations fp8", "only bf16"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(command, complaint):
    assert complaint in refusal(*command.split())


def test_no_fuse_reaches_the_plan():
    printed = succeed("plan", "gpt-oss-20b", "--device", "h100", "--no-fuse", "--json")
    assert json.loads(printed.stdout) == nybble.plan("gpt-oss-20b", "h100", fuse=False)


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot())
