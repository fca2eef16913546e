"""benchmarks/beside_vllm.py, with the real nybble on the CPU and a stand-in for vLLM."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import nybble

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


def table(printed):
    return [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| ")][1:]


def test_every_server_gets_the_same_requests_and_a_row_for_each_load(compare, tmp_path):
    result = compare("1:8:4", "3:5:2", "--plugin")
    assert result.returncode == 0, result.stderr
    assert "- vLLM, 0.99.0: `serve " in result.stdout
    assert f"- nybble, {nybble.__version__}: `serve " in result.stdout
    assert "--no-enable-prefix-caching --kv-cache-dtype bfloat16 --quantization nybble`" in result.stdout

    rows, names = table(result.stdout), ["vLLM", "vLLM with the plug-in", "nybble"]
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
    peer, own = table(result.stdout)
    assert (result.returncode, peer[4]) == (1, "the replies were not of the length asked for")
    assert (float(own[4]) > 0, own[6]) == (True, "")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--vllm", "/no/vllm"], "/no/vllm does not run"),
        (["--vllm-flags", "--fault crash"], "vLLM.log ends:\nout of memory"),
        (["--vllm-flags", "--fault fallback", "--plugin"], "does not say that nybble runs any layer"),
    ],
)
def test_it_stops_with_the_reason(compare, flags, reason):
    result = compare("1:4:2", *flags)
    assert result.returncode == 1
    assert reason in result.stderr
