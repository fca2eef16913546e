"""The table of `nybble bench decode --profile`."""

from __future__ import annotations

from nybble import _core
from nybble._cli import output

# Fused or not, they share a row, so that they can be compared and the cache's bytes count once.
_ATTENTION_ROLES = ("rope", "decode_attention", "rope_attention")
_TOTALS = ("all, one at a time", "the step")


def write_profile(report: _core.DecodeBenchmark, unfused: _core.DecodeBenchmark | None) -> None:
    figures = ["Floor µs", "Launches", "Time µs", *(["Unfused launches", "Unfused µs"] if unfused else [])]
    columns = [_cells(each) for each in (report, unfused) if each]
    floors = {_row_name(role["role"]): role["floor_microseconds"] for role in report["profile"]}
    floors |= dict.fromkeys(_TOTALS, report["floor_microseconds"])
    rows = [
        [
            name,
            f"{floors.get(name, 0):.0f}",
            *(cell for column in columns for cell in column.get(name, ["", ""])),
        ]
        for name in columns[-1]
    ]
    output.write("\n")
    output.write_table(["Role", *figures], rows, numeric=figures)


def _row_name(role: str) -> str:
    return "rope and attention" if role in _ATTENTION_ROLES else role


def _cells(report: _core.DecodeBenchmark) -> dict[str, list[str]]:
    rows: dict[str, list[_core.RoleProfile]] = {}
    for role in report["profile"]:
        rows.setdefault(_row_name(role["role"]), []).append(role)
    rows["all, one at a time"] = report["profile"]
    cells = {
        name: [
            str(sum(role["launches"] for role in roles)),
            f"{sum(role['microseconds'] for role in roles):.0f}",
        ]
        for name, roles in rows.items()
    }
    return cells | {"the step": [cells["all, one at a time"][0], f"{report['step_microseconds']:.0f}"]}
