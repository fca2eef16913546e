"""The table of `nybble bench decode --profile`."""

from __future__ import annotations

from typing import NamedTuple

from nybble import _reports
from nybble._cli import output

# Fused or not, they share a row, so that they can be compared and the cache's bytes count once.
_ROW_OF_ROLE = {
    **dict.fromkeys(("rope", "decode_attention", "draft_attention", "rope_attention"), "rope and attention"),
    **dict.fromkeys(("mhc_pre", "mhc_post", "mhc_post_pre"), "mhc post and pre"),
}


class _Cost(NamedTuple):
    floor_microseconds: float
    launches: int
    microseconds: float


def write_profile(
    report: _reports.DecodeBenchmark,
    unfused: _reports.DecodeBenchmark | None,
    mhc_unfused: _reports.DecodeBenchmark | None,
) -> None:
    figures = ["Floor µs", "Launches", "Time µs", *(["Unfused launches", "Unfused µs"] if unfused else [])]
    runs = [_costs(each["profile"], each["step_microseconds"]) for each in (report, unfused) if each]
    figures += [f"Verify {step['draft_tokens']} µs" for step in report["verify_steps"]]
    verifying = [_costs(step["profile"], step["microseconds"]) for step in report["verify_steps"]]
    rows = []
    for name in runs[-1]:  # Fusing takes rows away, and adds none.
        costs = [run.get(name) for run in runs]
        row = [name, f"{costs[0].floor_microseconds:.0f}" if costs[0] else "0"]
        for cost in costs:
            row += [str(cost.launches), f"{cost.microseconds:.0f}"] if cost else ["", ""]
        rows.append(row + [f"{run[name].microseconds:.0f}" if name in run else "" for run in verifying])
    output.write("\n")
    output.write_table(["Role", *figures], rows, numeric=figures)
    if mhc_unfused:
        output.write(f"\nWith only mHC unfused, the step takes {mhc_unfused['step_microseconds']:.0f} µs.\n")


def _costs(profile: list[_reports.RoleProfile], step_microseconds: float) -> dict[str, _Cost]:
    groups: dict[str, list[_reports.RoleProfile]] = {}
    for role in profile:
        name = _ROW_OF_ROLE.get(role["role"], role["role"])
        groups.setdefault(name, []).append(role)
    total = _add_up(profile)
    return {name: _add_up(roles) for name, roles in groups.items()} | {
        "all, one at a time": total,
        "the step": total._replace(microseconds=step_microseconds),
    }


def _add_up(roles: list[_reports.RoleProfile]) -> _Cost:
    return _Cost(
        sum(role["floor_microseconds"] for role in roles),
        sum(role["launches"] for role in roles),
        sum(role["microseconds"] for role in roles),
    )
