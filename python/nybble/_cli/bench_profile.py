"""The table of `nybble bench decode --profile`."""

from __future__ import annotations

from nybble import _core
from nybble._cli import output


def write_profile(report: _core.DecodeBenchmark, unfused: _core.DecodeBenchmark | None) -> None:
    figures = ["Floor µs", "Launches", "Time µs", *(["Unfused launches", "Unfused µs"] if unfused else [])]
    columns = [_cells(each) for each in (report, unfused) if each]
    # A role that only the fused step has comes last.
    floors = {
        row["role"]: row["floor_microseconds"]
        for each in (unfused, report)
        if each
        for row in each["profile"]
    }
    floors |= dict.fromkeys(["all, one at a time", "the step"], report["floor_microseconds"])
    rows = [
        [role, f"{floor:.0f}", *(cell for column in columns for cell in column.get(role, ["", ""]))]
        for role, floor in floors.items()
    ]
    output.write("\n")
    output.write_table(["Role", *figures], rows, numeric=figures)


def _cells(report: _core.DecodeBenchmark) -> dict[str, list[str]]:
    rows = {row["role"]: (row["launches"], row["microseconds"]) for row in report["profile"]}
    launches = sum(count for count, _ in rows.values())
    rows["all, one at a time"] = launches, sum(time for _, time in rows.values())
    rows["the step"] = launches, report["step_microseconds"]
    return {role: [str(count), f"{time:.0f}"] for role, (count, time) in rows.items()}
