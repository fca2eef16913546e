"""benchmarks/beside_vllm.py, with the real nybble on the CPU and a stand-in for vLLM."""

import json
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import nybble
from command_line import succeed

HERE = Path(__file__).parent


@pytest.fixture
def compare(pristine_chat_model, tmp_path):
    peer = tmp_path / "vllm"
    peer.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(HERE / "stand_in_vllm.py")])} "$@"\n')
    peer.chmod(0o755)
    command = [sys.executable, "-m", "benchmarks.beside_vllm", "--vllm", peer, "--output", tmp_path]
    command += ["--rounds", "2", "--nybble-flags", "--device cpu", pristine_chat_model]
    return lambda *more: subprocess.run(
        [*command, *more], cwd=HERE.parents[1], capture_output=True, text=True
    )


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog.")
    return ["--data", tmp_path / "text.txt", "--num-passages", "3", "--passage-tokens", "12"]


def tables(printed):
    blocks = [block.splitlines()[2:] for block in printed.split("\n\n") if block.startswith("| ")]
    return [[line[2:-2].split(" | ") for line in block] for block in blocks]


def test_every_server_gets_the_same_requests_and_a_row_for_each_load(compare, tmp_path):
    result = compare("1:8:4", "3:5:2", "--plugin")
    assert result.returncode == 0, result.stderr
    assert "- vLLM, 0.99.0: `serve " in result.stdout
    assert f"- nybble, {nybble.__version__}: `serve " in result.stdout
    assert "--no-enable-prefix-caching --kv-cache-dtype bfloat16 --quantization nybble`" in result.stdout

    (rows,), names = tables(result.stdout), ["vLLM", "vLLM with the plug-in", "nybble"]
    assert [row[:4] for row in rows] == [[*load, name] for load in ("184", "352") for name in names]
    rounds = list(map(json.loads, (tmp_path / "rounds.jsonl").read_text().splitlines()))
    assert [report["total_output_tokens"] for report in rounds] == [8, 8, 12, 12] * 3
    peer, own = (sum(report["output_throughput"] for report in rounds[at : at + 2]) / 2 for at in (0, 8))
    assert (rows[2][4], rows[2][6]) == (f"{own:.0f}", f"{own / peer:.2f}")

    logs = [(tmp_path / f"{name}.log").read_text().splitlines() for name in names[:2]]
    assert sorted(logs[0][1:]) == sorted(logs[1][2:])
    start, *requests = map(json.loads, logs[0])
    assert [request["temperature"] for request in requests] == [0] * 3 * (2 + 6)
    assert (start["host"], start["quiet"]) == ("127.0.0.1", "1")
    with pytest.raises(ProcessLookupError):
        os.kill(start["process"], 0)


def test_a_server_that_does_less_work_gets_no_figure(compare):
    result = compare("2:8:4", "--vllm-flags", "--fault short")
    ((peer, own),) = tables(result.stdout)
    assert (result.returncode, peer[4]) == (1, "the replies were not of the length asked for")
    assert (float(own[4]) > 0, own[6]) == (True, "")


def test_log_probabilities_are_compared_without_a_load(compare, data, pristine_chat_model):
    result = compare("--plugin", "--trace", "--start-together", *data)
    assert result.returncode == 0, result.stderr
    assert "  - nybble runs MoE()\n" in result.stdout
    assert "3 of a request's 4 kernels were nybble's, 2 of them in CUDA graphs" in result.stdout

    (_, plugin, own), differences = tables(result.stdout)
    evaluated = succeed("eval", "perplexity", pristine_chat_model, "--device", "cpu", "--json", *data)
    assert float(own[1]) == pytest.approx(json.loads(evaluated.stdout)["perplexity"], rel=1e-3)
    assert float(plugin[2]) == pytest.approx(math.exp(0.25), abs=1e-4)
    rows = {(row[0], row[1]): row[2:] for row in differences}
    assert rows["vLLM with the plug-in, prompts", "vLLM, prompts"] == ["33", *["0.2500"] * 4]
    for kind, tokens, distance in [
        ("prompts together", 33, 0.02),
        ("decoding", 18, 0.5),
        ("decoding together", 18, 0.52),
    ]:
        assert rows[f"vLLM, {kind}", "its own prompts"] == [str(tokens), *[f"{distance:.4f}"] * 4]
        # Tokens out of line would be whole units apart.
        assert float(rows[f"nybble, {kind}", "its own prompts"][2]) < 0.05


@pytest.mark.parametrize(
    ("fault", "reason", "table_count"),
    [
        ("infinite", "vLLM, log-probabilities: a log-probability is not finite", 1),
        ("idle", "plug-in, trace: none of the 4 kernels in the trace is nybble's", 3),
        ("fallback", "does not say that nybble runs any layer", 3),
    ],
)
def test_a_failure_leaves_the_other_figures(compare, data, fault, reason, table_count):
    result = compare("--no-engine", "--plugin", "--trace", "1:4:2", *data, "--vllm-flags", f"--fault {fault}")
    assert (result.returncode, len(tables(result.stdout))) == (1, table_count)
    assert reason in result.stderr
    assert "- nybble," not in result.stdout


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--vllm", "/no/vllm"], "/no/vllm does not run"),
        (["--vllm-flags", "--fault crash"], "vLLM.log ends:\nout of memory"),
        (["--data", "/no/text.txt"], "/no/text.txt"),
    ],
)
def test_it_stops_with_the_reason(compare, flags, reason):
    result = compare("1:4:2", *flags)
    assert result.returncode == 1
    assert reason in result.stderr
