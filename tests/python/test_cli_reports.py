"""`nybble plan` and `nybble bench`."""

import json
import re

import pytest

from checkpoints.deepseek_v4 import make_checkpoint
from command_line import refusal, succeed
from nybble._cli.output import warn_if_below_floor
from text_files import write_json

SMALL_MOE = ("--hidden", 256, "--width", 128, "--experts", 8, "--top-k", 2, "--tokens", "1,5")


def report(*arguments):
    return json.loads(succeed(*arguments, "--json").stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_plan_for_a_gpu_that_is_not_here(model):
    plan = report("plan", model, "--device", "h100")
    assert "h100" in plan["device"]["name"].lower()
    assert {"moe", "linear", "attention"} <= {operation["op"] for operation in plan["operations"]}
    table = succeed("plan", model, "--device", "h100").stdout
    for operation in plan["operations"]:
        assert 1 <= operation["tokens"][0] <= operation["tokens"][1]
        assert operation["shared_memory_bytes"] <= plan["device"]["shared_memory_per_block"]
        assert isinstance(operation["run_on_hardware"], bool)
        assert all(rejected["kernel"] and rejected["reasons"] for rejected in operation["rejected"])
        assert operation["kernel"] in table


def test_plan_shows_which_ranges_use_fp8():
    plan = report("plan", "gpt-oss-20b", "--device", "h100", "--activations", "fp8")
    first, *_, last = (operation for operation in plan["operations"] if operation["op"] == "moe")
    assert last["kernel"] == "cuda_moe_pipelined_fp8"
    assert first["precision"] != last["precision"]


def test_plan_needs_only_the_config(chat_model):
    (chat_model / "model.safetensors").unlink()
    plain = report("plan", chat_model, "--device", "cpu")
    quantized = report("plan", chat_model, "--device", "cpu", "--quantize", "nvfp4")
    assert quantized["weight_bytes"] < plain["weight_bytes"]


def test_plan_warns_of_weights_that_cannot_fit(chat_model):
    assert "warning" not in succeed("plan", chat_model, "--device", "h100").stderr
    path = chat_model / "config.json"
    write_json(path, json.loads(path.read_text()) | {"hidden_size": 16384, "moe_intermediate_size": 131072})
    too_large = succeed("plan", chat_model, "--device", "h100")
    assert "not enough memory" in too_large.stderr
    assert "78.7 GiB" in too_large.stderr
    assert "\nFits    no: " in too_large.stdout
    assert "cuda_moe" in too_large.stdout


def test_plan_prints_a_folders_name_as_it_is(chat_model):
    folder = chat_model.rename(chat_model.with_name("[bold]x:smile:\x1b"))
    assert r"[bold]x:smile:\x1b" in succeed("plan", folder).stdout


def test_bench_moe(fast_device):
    timings = report("bench", "moe", "gpt-oss-20b", *SMALL_MOE, "--device", fast_device)["timings"]
    assert [timing["tokens"] for timing in timings] == [1, 5]
    for timing in timings:
        assert min(timing["microseconds"], timing["floor_microseconds"]) > 0
        assert timing["relative_error"] <= (0.02 if fast_device == "cpu" else 0.005)
    kernel = timings[0]["kernel"]
    table = succeed(
        "bench", "moe", *SMALL_MOE, "--format=mxfp4", "--device", fast_device, f"--kernel=moe={kernel}"
    )
    assert "Floor" in table.stdout
    assert kernel in table.stdout


def test_balanced_routing_touches_every_expert_that_it_can():
    layer = ("--hidden", "64", "--width", "32", "--experts", "12", "--top-k", "3", "--tokens", "2,4")
    result = report("bench", "moe", *layer, "--format", "fp8", "--device", "reference", "--balanced")
    assert [timing["experts_touched"] for timing in result["timings"]] == [6, 12]


def test_bench_moe_in_fp8_gives_both_errors():
    arguments = ("bench", "moe", "gpt-oss-20b", *SMALL_MOE, "--device", "reference", "--activations", "fp8")
    result = report(*arguments)
    assert result["activations"] == "fp8"
    for timing in result["timings"]:
        assert timing["quantizes_activations"]
        assert timing["relative_error"] < 0.01 < timing["exact_relative_error"] < 0.1
    table = succeed(*arguments)
    assert "Exact error" in table.stdout
    assert "twice" in table.stderr


@pytest.mark.parametrize(
    ("arguments", "kernel", "bytes_for_five", "tolerance"),
    [
        ("mhc --hidden 64 --tokens 1,5", "avx2_mhc_post_pre", 5 * 10 * 64 * 2 + 24 * 256 * 4, 0.004),
        ("quantize --width 64 --experts 3 --rows 1,5", "avx2_quantize", 5 * (256 + 32 + 4), 0),
    ],
)
def test_bench_of_a_fusion(arguments, kernel, bytes_for_five, tolerance):
    arguments = ("bench", *arguments.split(), "--device", "cpu")
    one, five = report(*arguments)["timings"]
    assert (one["tokens"], five["bytes"], five["fused"]["kernels"]) == (1, bytes_for_five, kernel)
    assert " + " in five["unfused"]["kernels"]
    for variant in (one["fused"], five["fused"], five["unfused"]):
        assert variant["microseconds"] > 0
        assert variant["relative_error"] <= tolerance
    assert kernel in succeed(*arguments).stdout


def test_bench_decode(chat_model, fast_device):
    arguments = ("bench", "decode", chat_model, "--context", 32, "--max-tokens", 4, "--device", fast_device)
    result = report(*arguments)
    assert (result["context_tokens"], result["output_tokens"]) == (32, 4)
    assert min(result["tokens_per_second"], result["floor_microseconds"]) > 0
    assert "Floor" in succeed(*arguments).stdout


def test_bench_decode_profile(chat_model, fast_device):
    arguments = ("bench", "decode", chat_model, "--profile", "--context", 32, "--max-tokens", 4)
    result = report(*arguments, "--device", fast_device)
    fused, unfused = ({row["role"]: row for row in each["profile"]} for each in (result, result["unfused"]))
    layers = fused["qkv"]["launches"]
    assert (unfused["qkv"]["launches"], unfused["norm"]["launches"]) == (3 * layers, 2 * layers)
    assert unfused.keys() - fused.keys() == {"norm", "rope", "decode_attention"}
    assert fused.keys() - unfused.keys() == {"rope_attention"}
    assert all(row["microseconds"] > 0 for row in fused.values())
    floor = sum(row["floor_microseconds"] for row in fused.values())
    assert floor == pytest.approx(result["floor_microseconds"])
    table = succeed(*arguments, "--device", fast_device).stdout.partition("Unfused µs")[2]
    rows = {name: figures.split() for name, figures in re.findall(r"([a-z][a-z_, ]*[a-z]) +(\d.*)", table)}
    *roles, total, _ = rows.values()
    assert len(rows["rope and attention"]) == 5
    assert sum(int(row[0]) for row in roles) == pytest.approx(int(total[0]), abs=len(roles) / 2)


def test_the_profile_times_a_step_with_only_mhc_unfused(tmp_path):
    folder = make_checkpoint("deepseek").write(tmp_path)
    arguments = ("bench", "decode", folder, "--profile", "--context", 8, "--max-tokens", 2, "--device", "cpu")
    result = report(*arguments)
    fused, apart = (
        {row["role"]: row["launches"] for row in each["profile"]} for each in (result, result["mhc_unfused"])
    )
    sublayers = 2 * fused["experts"]
    assert [fused.pop(role) for role in ("mhc_pre", "mhc_post_pre", "mhc_post")] == [1, sublayers - 1, 1]
    assert [apart.pop(role) for role in ("mhc_pre", "mhc_post_apart")] == [sublayers, sublayers]
    assert fused == apart
    assert result["mhc_unfused"]["bytes_per_token"] == result["bytes_per_token"]
    assert re.search(r"mhc post and pre .*With only mHC unfused", succeed(*arguments).stdout, re.DOTALL)


def test_a_time_below_its_floor_is_explained(recwarn):
    warn_if_below_floor([(20.0, 15.0)])
    assert not any(issubclass(warning.category, UserWarning) for warning in recwarn)
    with pytest.warns(UserWarning, match="caches"):
        warn_if_below_floor([(20.0, 15.0), (14.0, 15.0)])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan gpt-oss-20b --device nonesuch", "h100"),
        ("plan gpt-oss-20b --kernel moe=nonesuch", "nonesuch"),
        ("plan gpt-oss-20b --kernel nonesuch=a", "nonesuch"),
        ("plan gpt-oss-20b --kernel moe=a --kernel moe=b", "two kernels"),
        ("plan gpt-oss", "gpt-oss-20b"),
        ("plan gpt-oss-20b --activations int8", "auto, bf16, fp8 or fp4"),
        ("plan gpt-oss-20b --activations fp8 --device a100", "lacks"),
        ("plan qwen3-30b-a3b --activations fp8 --device h100", "or mxfp4 experts"),
        ("run gpt-oss-20b --load-format dummy --activations fp8 --device cpu -p a", "Hopper"),
        ("bench decode gpt-oss-20b --activations fp8 --device cpu", "Hopper"),
        ("bench moe gpt-oss-20b --activations fp8 --device cpu", "Hopper"),
        ("bench moe --activations fp16 --device cpu", "need a GPU"),
        ("bench moe nonesuch", "gpt-oss-20b"),
        ("bench moe --tokens 1,x", "--tokens"),
        ("bench moe --tokens 0", "token"),
        ("bench moe --kernel linear=a", "moe"),
        ("bench moe --width 232", "232"),
        ("bench mhc --kernel moe=a", "mhc_post_pre"),
        ("bench mhc --device cpu --kernel mhc_post_pre=a", "avx2_mhc_post_pre"),
        ("bench mhc --tokens 1000000", "65536"),
        ("bench quantize --width 24", "multiple of 16"),
        ("bench quantize --experts 0", "experts"),
        ("plan gpt-oss-20b --kernel mhc_pre=avx2_mhc_pre", "mhc_pre"),
        ("bench decode --context 0", "context"),
        ("bench decode --max-tokens 4 --num-speculative-tokens 4", "(--max-tokens) must be at least 5"),
    ],
)
def test_mistakes(command, message):
    assert message in refusal(*command.split())
