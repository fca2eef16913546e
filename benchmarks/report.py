"""Turns a results file into Markdown tables, and a plot of the MoE layer's time against tokens."""

# mypy: disable-error-code="import-not-found"

import argparse
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_BF16_PEERS = ("humming", "triton_kernels", "marlin", "torch-bf16")
_MHC_PEERS = ("sglang", "torch.compile")


@dataclass(frozen=True)
class Limits:
    """By default, those measured on an H100 80GB HBM3."""

    gigabytes_a_second: float = 3215
    teraflops: float = 783

    def floor(self, record: Record) -> float:
        """In µs, for FP4 weights and bf16 arithmetic."""
        reading = record["bytes"] / self.gigabytes_a_second / 1e3
        return float(max(reading, record["operations"] / self.teraflops / 1e6))


class Panel:
    """One shape's results under one routing."""

    def __init__(self, records: Sequence[Record], limits: Limits) -> None:
        self.shape = records[0]["shape"]
        self.tokens = sorted(_distinct(records, "tokens"))
        self.floors = {record["tokens"]: limits.floor(record) for record in records if "bytes" in record}
        # For each contender and token count: the fastest right variant, or else one that says what failed.
        self.rows: dict[str, dict[int, Record]] = {name: {} for name in _distinct(records, "contender")}
        for record in sorted(records, key=_time, reverse=True):
            self.rows[record["contender"]][record["tokens"]] = record

    def times(self, contender: str) -> dict[int, float]:
        row = self.rows.get(contender, {})
        return {tokens: _time(row[tokens]) for tokens in sorted(row) if row[tokens]["status"] == "ok"}

    def speedups(self, contender: str, peers: Iterable[str]) -> dict[int, float]:
        """Over the fastest of `peers` at each token count."""
        others = [self.times(peer) for peer in peers]
        return {
            tokens: min(times.get(tokens, math.inf) for times in others) / time
            for tokens, time in self.times(contender).items()
            if any(tokens in times for times in others)
        }


def load(path: Path) -> list[Record]:
    """A later result replaces an earlier one for the same cell and variant."""
    cells: dict[tuple[object, ...], dict[str | None, Record]] = {}
    for line in path.read_text().splitlines():
        record = json.loads(line)
        key = tuple(record[name] for name in ("layer", "skew", "shape", "contender", "tokens"))
        variants = cells.setdefault(key, {})
        variants.pop(None, None)  # a failure that came before any variant
        variants[record.get("variant")] = record
    return [record for variants in cells.values() for record in variants.values()]


def make_panels(records: Sequence[Record], layer: str, skew: float, limits: Limits) -> list[Panel]:
    chosen = [
        record for record in _where(records, layer=layer, skew=skew) if record["status"] != "unsupported"
    ]
    return [Panel(_where(chosen, shape=shape), limits) for shape in _distinct(chosen, "shape")]


def markdown(records: Sequence[Record], limits: Limits) -> str:
    devices, versions = (", ".join(_distinct(records, name)) for name in ("device", "version"))
    parts = [
        f"Times are µs a call on {devices}, with {versions}. The error is a row's largest, in relative L2. "
        f"The floor is for {limits.gigabytes_a_second:g} GB/s and {limits.teraflops:g} TFLOP/s."
    ]
    for skew in sorted(_distinct(_where(records, layer="moe"), "skew")):
        if panels := make_panels(records, "moe", skew, limits):
            parts += [f"## The MoE layer, {f'skew {skew:g}' if skew else 'uniform routing'}", _times(panels)]
            parts += _comparison(panels, "nybble", _BF16_PEERS)
            parts += _comparison(panels, "nybble-fp8", ["humming-fp8"])
    if any("products_microseconds" in record for record in records):
        parts += ["## The peers' two products alone", _products(make_panels(records, "moe", 0, limits))]
    if panels := make_panels(records, "linear", 0, limits):
        parts += ["## The linear layer, outputs by inputs", _times(panels)]
    if panels := make_panels(records, "mhc", 0, limits):
        parts += ["## mHC: post, pre and RMSNorm", _times(panels), *_comparison(panels, "nybble", _MHC_PEERS)]
    if failures := _failures(records):
        parts += ["## Not timed", failures]
    return "\n\n".join(parts) + "\n"


def _times(panels: Sequence[Panel]) -> str:
    tokens = _columns(panels)
    rows = []
    for panel in panels:
        rows.append(
            [f"**{panel.shape}**: floor", *(_number(panel.floors.get(count)) for count in tokens), ""]
        )
        for name, row in panel.rows.items():
            errors = [record["error"] for record in row.values() if record["status"] == "ok"]
            error = f"{max(errors):.4f}" if errors else ""
            rows.append([name, *(_entry(row.get(count)) for count in tokens), error])
    return markdown_table(["Tokens", *map(str, tokens), "Error"], rows)


def _comparison(panels: Sequence[Panel], contender: str, peers: Sequence[str]) -> list[str]:
    present = [peer for peer in peers if any(panel.times(peer) for panel in panels)]
    by_shape = {panel.shape: row for panel in panels if (row := panel.speedups(contender, present))}
    speedups = [speedup for row in by_shape.values() for speedup in row.values()]
    if not speedups:
        return []
    tokens = _columns(panels)
    rows = [
        [shape, *(f"{row[count]:.2f}" if count in row else "" for count in tokens)]
        for shape, row in by_shape.items()
    ]
    return [
        f"The speed of {contender} over the fastest of {', '.join(present)}. It is ahead in "
        f"{sum(speedup > 1 for speedup in speedups)} of {len(speedups)} cells, and the geometric mean is "
        f"{statistics.geometric_mean(speedups):.2f}.",
        markdown_table(["Tokens", *map(str, tokens)], rows),
    ]


def _products(panels: Sequence[Panel]) -> str:
    tokens = _columns(panels)
    rows = []
    for panel in panels:
        for name, row in panel.rows.items():
            times = [_number(row.get(count, {}).get("products_microseconds")) for count in tokens]
            if any(times):
                rows.append([f"{panel.shape}, {name}", *times])
    return markdown_table(["Tokens", *map(str, tokens)], rows)


def _failures(records: Sequence[Record]) -> str:
    cells: dict[str, list[Record]] = {}
    for record in records:
        if record["status"] != "ok":
            name = record["contender"] + (f" ({record['variant']})" if "variant" in record else "")
            cells.setdefault(f"{name}, {record['status']}: {record['reason']}", []).append(record)
    return "\n".join(
        f"- {what} ({', '.join(_distinct(group, 'shape'))}; {len(group)} of its cells)"
        for what, group in cells.items()
    )


def plot(panels: Sequence[Panel], path: Path) -> None:
    import matplotlib  # only the plot needs it
    from matplotlib.figure import Figure

    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5 * columns, 3.8 * rows + 0.6), layout="constrained")
    names = list(dict.fromkeys(name for panel in panels for name in panel.rows))
    lines = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log")
        axes.set(title=panel.shape, xlabel="tokens", ylabel="µs a call")
        axes.set_xticks(panel.tokens, [str(count) for count in panel.tokens])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.grid(alpha=0.3)
        for name in panel.rows:
            if times := panel.times(name):
                (lines[name],) = axes.plot(
                    list(times),
                    list(times.values()),
                    ".--" if name.endswith("fp8") else ".-",
                    color=f"C{names.index(name)}",
                    linewidth=2.4 if name == "nybble" else 1.2,
                )
        counts = sorted(panel.floors)
        (lines["floor"],) = axes.plot(counts, [panel.floors[count] for count in counts], "k:")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=2 * columns, frameon=False)
    # Text stays text and nothing varies between runs, so the file is small and its changes are real.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nybble"}):
        figure.savefig(path, format="svg", metadata={"Date": None})


def _time(record: Record) -> float:
    return float(record["microseconds"]) if record["status"] == "ok" else math.inf


def _where(records: Iterable[Record], **fields: object) -> list[Record]:
    return [record for record in records if fields.items() <= record.items()]


def _distinct(records: Iterable[Record], name: str) -> list[Any]:
    return list(dict.fromkeys(record[name] for record in records if name in record))


def _columns(panels: Sequence[Panel]) -> list[int]:
    return sorted({count for panel in panels for count in panel.tokens})


def _number(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.{1 if microseconds < 100 else 0}f}"


def _entry(record: Record | None) -> str:
    if record is None:
        return ""
    return _number(record["microseconds"]) if record["status"] == "ok" else str(record["status"])


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, metavar="SVG", help="uniform routing; needs matplotlib")
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument(
        "--bandwidth", type=float, default=Limits.gigabytes_a_second, help="GB/s, for the floor"
    )
    parser.add_argument("--rate", type=float, default=Limits.teraflops, help="bf16 TFLOP/s, for the floor")
    options = parser.parse_args()
    if not options.results.is_file():
        parser.error(f"there is no file {options.results}")

    records = [record for record in load(options.results) if record["contender"] not in options.without]
    limits = Limits(options.bandwidth, options.rate)
    print(markdown(records, limits), end="")
    if options.plot:
        panels = [panel for panel in make_panels(records, "moe", 0, limits) if panel.floors]
        if not panels:
            parser.error("there are no MoE results to plot")
        plot(panels, options.plot)


if __name__ == "__main__":
    main()
