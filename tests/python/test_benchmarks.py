import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_layers import on_each_device

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


@pytest.fixture
def load(monkeypatch):
    """Imports a module of benchmarks/, which is not installed."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def python(*arguments, **environment):
    """In a new process, since the benchmarks fork and this one may have threads or a CUDA context."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_commands_time_and_check_nybble(tmp_path):
    path = tmp_path / "results.jsonl"
    options = [path, "--quick", "--device", "cpu", "--tokens", 1, 9]
    shapes = ["--shapes", "nvfp4:64:32:12:3", "mxfp4:64:96:8:2"]
    contenders = ["--contenders", "nybble", "nybble-sigmoid"]
    python("-m", "benchmarks.moe", *options, *shapes, *contenders, "--skew", 1.2, "--skew-tokens", 5)
    python("-m", "benchmarks.linear", *options, "--size", 48, 64)
    records = read(path)
    assert [record["status"] for record in records] == ["ok"] * (2 * 2 * 3 + 3 * 2)
    assert all(0 < record["error"] < 0.02 and record["microseconds"] > 0 for record in records)
    assert records[0]["bytes"] == 3 * (3 * 64 * 32) * 9 / 16

    report = python("-m", "benchmarks.report", path)
    assert all(text in report for text in ("uniform routing", "skew 1.2", "**48x64**", "| nybble-sigmoid |"))


def test_steps_are_timed_by_load_prompt_and_sampling(pristine_chat_model):
    sizes = ["--streams", 1, 3, "--prompts", 9, "--context", 20, "--steps", 2, "--rounds", 1]
    printed = python("-m", "benchmarks.steps", pristine_chat_model, "--device", "cpu", "--sampling", *sizes)
    _, _, *rows = (line.split(" | ") for line in printed.splitlines() if line.startswith("|"))
    assert [(row[0], len(row)) for row in rows] == [("| 1", 6), ("| 3", 6)]
    assert "The first token after 9: " in printed


def test_the_reference_has_biases_and_the_gpt_oss_activation(load):
    problems = load("problem")
    problem = problems.Problem(problems.Shape("small", "mxfp4", 64, 32, 9, 2, True, problems.GPT_OSS), CPU)
    generator = torch.Generator().manual_seed(0)
    x, logits = 3 * torch.randn(6, 64, generator=generator), torch.randn(6, 9, generator=generator)
    output = load("contenders").CONTENDERS["nybble"].build(problem)(x, logits, "stock")
    expected = problem.reference(x, logits, "softmax")
    assert (output - expected).norm() < 0.02 * expected.norm()  # the CPU rounds activations to int8


@pytest.mark.parametrize("skew", [0, 1.2])
def test_no_expert_is_used_again_before_all_the_others(load, skew):
    shape = load("problem").SHAPES["qwen3-30b-a3b"]
    logits, touched = load("routings").rotating_logits(shape, 1, skew, 2, load("timing").QUICK, CPU)
    assert touched == shape.top_k
    for weight_set in range(2):
        ids = logits[weight_set::2].topk(shape.top_k).indices
        assert sorted(ids.flatten().tolist()) == list(range(shape.experts))


def test_skew_concentrates_the_routing(load):
    shape = load("problem").SHAPES["qwen3-30b-a3b"]
    uniform, skewed = (
        load("routings").rotating_logits(shape, 8, skew, 16, load("timing").QUICK, CPU)[1]
        for skew in (0, 1.2)
    )
    assert uniform == pytest.approx(128 * (1 - (1 - 8 / 128) ** 8), rel=0.05)
    assert skewed < 0.75 * uniform


def test_wrong_output_is_not_accepted(load):
    timing = load("timing")
    expected, rows = torch.ones(2, 4), torch.tensor([0, 2])
    unchecked_nan = torch.tensor([1, torch.nan, 1])[:, None].expand(3, 4)
    outputs = torch.full((3, 4), 1.01), torch.full((3, 4), 1.03), unchecked_nan
    results = [timing.judge(timing.Timing(1, 0, output), rows, expected, 0.02) for output in outputs]
    assert [result["status"] for result in results] == ["ok", "wrong", "wrong"]


MISBEHAVING_JOBS = """
import os, pathlib, sys, time
from benchmarks.isolation import run_jobs

class Job:
    def __init__(self, name):
        self.name = name
    def cells(self):
        return [{"contender": self.name, "tokens": tokens} for tokens in (1, 2, 3)]
    def prepare(self):
        if self.name == "absent":
            import an_absent_library
        if self.name == "unready":
            os._exit(4)
    def measure(self, cell):
        if cell["tokens"] == 2:
            if self.name == "crash":
                os._exit(3)
            if self.name == "hang":
                time.sleep(60)
            if self.name == "error":
                1 / 0
        yield cell | {"status": "ok"}

names = "absent", "unready", "crash", "hang", "error", "sound"
run_jobs([Job(name) for name in names], pathlib.Path(sys.argv[1]), 3)
"""


def test_a_failure_loses_only_its_own_cell(tmp_path):
    python("-c", MISBEHAVING_JOBS, tmp_path / "results.jsonl")
    outcomes = {}
    for record in read(tmp_path / "results.jsonl"):
        outcomes.setdefault(record["contender"], []).append(record.get("reason", record["status"]))
    assert outcomes == {
        "absent": ["No module named 'an_absent_library'"] * 3,
        "unready": ["ok"] * 3,
        "crash": ["ok", "its process ended with status 3", "ok"],
        "hang": ["ok", "it ran out of time", "ok"],
        "error": ["ok", "ZeroDivisionError: division by zero", "ok"],
        "sound": ["ok"] * 3,
    }


GLUED_LAYER = """
import torch
from benchmarks.contenders import glue
from benchmarks.problem import GPT_OSS, Problem, Shape

problem = Problem(Shape("small", "mxfp4", 64, 32, 10, 3, True, GPT_OSS), torch.device("cpu"))
gate_up, down = (problem.spread(part.values()) for part in (problem.gate_up, problem.down))
gate_up_bias, down_bias = (problem.spread(part.bias.float()) for part in (problem.gate_up, problem.down))
torch.manual_seed(0)
for tokens in (1, 21):
    x, logits = 4 * torch.randn(tokens, 64), torch.randn(tokens, 10)
    choices = glue.choose(logits, 3)
    order = glue.sort(choices)
    rows = (gate_up[order.block_experts] @ glue.scatter(x, order.positions)[..., None])[..., 0]
    rows = glue.activate(rows, GPT_OSS, gate_up_bias, order.block_experts)
    rows = (down[order.block_experts] @ rows[..., None])[..., 0]
    output = glue.combine(glue.pad(rows, 80), choices, 64, order.positions, down_bias)
    torch.testing.assert_close(output, problem.reference(x, logits, "softmax"), rtol=1e-4, atol=1e-4)
    assert order.offsets.diff().equal(choices.counts)
    assert order.weights.equal(choices.weights.flatten()[order.pairs])

    order = glue.sort(choices, 4)
    pairs = order.pairs[: int(order.total)]
    real = pairs != 3 * tokens
    assert sorted(pairs[real].tolist()) == list(range(3 * tokens))
    experts = order.block_experts.repeat_interleave(4)[: len(pairs)]
    assert choices.ids.flatten()[pairs[real]].equal(experts[real])
"""


def test_the_glue_makes_a_whole_layer():
    pytest.importorskip("triton", reason="the glue is written in Triton")
    python("-c", GLUED_LAYER, TRITON_INTERPRET="1")


@pytest.fixture
def results(tmp_path):
    def record(contender, variant, microseconds, status="ok"):
        cell = {"layer": "moe", "shape": "small", "skew": 0.0, "tokens": 8, "contender": contender}
        measured = {"microseconds": microseconds, "error": 0.003, "bytes": 32.15e6, "operations": 1}
        return cell | measured | {"variant": variant, "status": status, "reason": "far off"}

    records = [
        record("nybble", "stock", 5),
        record("nybble", "stock", 20),
        record("humming", "indexed", 50),
        record("humming", "grouped", 1, "wrong"),
        record("triton_kernels", "stock", 40),
        record("triton_kernels", "tuned", 30),
    ]
    path = tmp_path / "results.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_report_takes_the_latest_run_and_the_fastest_right_variant(results):
    report = python("-m", "benchmarks.report", results)
    for text in ("floor | 10.0 |", "nybble | 20.0 |", "humming | 50.0 |", "triton_kernels | 30.0 |"):
        assert text in report
    assert "| small | 1.50 |" in report
    assert "humming (grouped), wrong: far off" in report


def test_the_plot_names_each_line(results, tmp_path):
    pytest.importorskip("matplotlib", reason="the plot needs matplotlib")
    python("-m", "benchmarks.report", results, "--plot", tmp_path / "plot.svg")
    plot = (tmp_path / "plot.svg").read_text()
    assert all(f">{name}<" in plot for name in ("small", "nybble", "humming", "floor"))


@on_each_device
def test_the_mhc_command_times_and_checks_nybble(device, tmp_path):
    path = tmp_path / "results.jsonl"
    sizes = ["--hidden", 256, "--tokens", 1, 40]
    python("-m", "benchmarks.mhc", path, "--quick", "--device", device, "--contenders", "nybble", *sizes)
    records = read(path)
    assert [(record["tokens"], record["status"]) for record in records] == [(1, "ok"), (40, "ok")]
    assert all(0 < record["error"] < 0.004 and record["microseconds"] > 0 for record in records)
    assert records[0]["bytes"] == 2 * (5 * 256 * 2) + 24 * 1024 * 4
    report = python("-m", "benchmarks.report", path)
    assert all(text in report for text in ("## mHC", "**hidden 256**", "| nybble |"))


def test_every_output_of_every_mhc_variant_is_checked(load, monkeypatch):
    contenders = load("contenders.mhc")
    right = contenders.CONTENDERS["nybble"].variants()["fused"]

    def spoil(index):
        return lambda *call: [part * (1.1 if i == index else 1) for i, part in enumerate(right(*call))]

    variants = {
        "broken": lambda *call: 1 / 0,
        **{str(index): spoil(index) for index in range(4)},
        "right": right,
    }
    monkeypatch.setitem(contenders.CONTENDERS, "peer", contenders.Contender("torch", lambda: variants))
    job = load("mhc").MhcJob("peer", 64, 3, load("timing").Method(least_graph_bytes=0), CPU)
    assert [record["status"] for record in job.measure(job.cells()[0])] == ["failed", *["wrong"] * 4, "ok"]


@on_each_device
def test_the_mhc_swap_saves_launches(device):
    sizes = ["--hidden", 64, "--layers", 1, "--steps", 1]
    output = python("-m", "benchmarks.accelerate", "--device", device, *sizes)
    before, after = (int(output.split(f"| {name} | ")[1].split()[0]) for name in ("before", "after"))
    assert 0 < after < before - 200


def test_the_serving_command_times_a_load_and_checks_its_routing(chat_model, tmp_path):
    printed = python(
        "-m", "benchmarks.serving", chat_model, "3:8:4", "--device", "cpu", "--tokenizers", tmp_path
    )
    ready, load, routing = map(json.loads, printed.splitlines())
    assert ready["ready_seconds"] >= 0
    assert (load["completed"], load["total_output_tokens"]) == (3, 12)
    assert routing["routing"]["experts_per_step"] > 1


def test_the_constraints_command_times_each_schema(chat_model):
    sizes = ["--streams", 3, "--tokens", 12, "--repeats", 1]
    printed = python("-m", "benchmarks.constraints", chat_model, chat_model, "--device", "cpu", *sizes)
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| 3 |")]
    assert [row[1] for row in rows] == ["none", "records", "records, maxLength 40"]
    assert all(float(row[2]) >= 0 for row in rows)
