"""`nybble selftest`, and the support table that comes from the same list of kernels."""

import itertools
import json
import re
from pathlib import Path

import pytest
import typer

from command_line import refusal, succeed
from nybble import _core
from nybble._cli import selftest

GPUS_PAGE = Path(__file__).parents[2] / "docs" / "gpus.md"
TABLE = re.compile(r"(?<=<!-- support table -->\n).*(?=<!-- end of support table -->)", re.DOTALL)


def test_every_kernel_passes(fast_device):
    report = json.loads(succeed("selftest", "--device", fast_device, "--json").stdout)
    assert report["passed"]
    assert report["device"]["backend"] == fast_device
    assert {"moe", "attention", "mhc_post_pre", "quantize"} <= {kernel["op"] for kernel in report["kernels"]}
    for kernel in report["kernels"]:
        assert bool(kernel["cases"]) != bool(kernel["reasons"])
        assert kernel["error"] <= kernel["tolerance"]


def test_the_report_gives_each_failure_and_skip(monkeypatch, capsys):
    report = _core.list_kernels("a100")
    report["kernels"][0] |= {"cases": 3, "error": float("nan"), "failure": "the relative error is nan"}
    monkeypatch.setattr(_core, "selftest", lambda *_: report)
    with pytest.raises(typer.Exit) as ending:
        selftest.selftest()
    assert ending.value.exit_code == 1
    printed = capsys.readouterr().out
    assert "NVIDIA A100 80GB, sm_80" in printed
    assert "cuda_embedding: the relative error is nan" in printed
    assert "cuda_moe_pipelined: needs warpgroup products (wgmma)" in printed
    assert ", 1 failed, " in printed


def test_a_preset_cannot_be_tested():
    assert "not 'h100'" in refusal("selftest", "--device", "h100")


def support(preset):
    try:
        report = _core.list_kernels(preset)
    except _core.Error:
        return {}
    mark = "yes" if report["device"]["run_on_hardware"] else "untested"
    return {kernel["kernel"]: "no" if kernel["reasons"] else mark for kernel in report["kernels"]}


def support_table():
    """Neighbouring GPUs share a column, and kernels a row, when they do not differ."""
    groups = [(marks, list(presets)) for marks, presets in itertools.groupby(_core.device_presets(), support)]
    rows = [["Kernels", *(", ".join(presets) for _, presets in groups)], ["---"] * (len(groups) + 1)]

    def cells(kernel):
        return [marks.get(kernel, "no") for marks, _ in groups]

    for marks, kernels in itertools.groupby(sorted(support("h100"), key=cells, reverse=True), cells):
        rows.append([", ".join(f"`{kernel}`" for kernel in kernels), *marks])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_support_table_follows_the_catalogue():
    """After a change to the catalogue, running this file rewrites the table."""
    assert TABLE.search(GPUS_PAGE.read_text())[0] == support_table()


if __name__ == "__main__":
    GPUS_PAGE.write_text(TABLE.sub(support_table(), GPUS_PAGE.read_text()))
