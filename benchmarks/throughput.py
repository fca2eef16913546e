"""Times a running server under a load, and sets several servers' rates side by side."""

import statistics
from typing import Any

from benchmarks.report import markdown_table
from benchmarks.serving import Load
from nybble._load.benchmark import Settings, run_benchmark
from nybble._load.client import Client

Rounds = list[dict[str, Any]]  # the client's reports


def time_rounds(url: str, load: Load, vocabulary: int, rounds: int, waves: int) -> Rounds:
    """Every server gets the same prompts."""
    reports = []
    for seed in range(1 + rounds):
        settings = Settings(
            endpoint="/v1/completions",
            input_len=load.input_length,
            output_len=load.output_length,
            num_prompts=load.prompts * waves,
            request_rate=float("inf"),
            max_concurrency=load.prompts,
            tokenizer=None,
            vocab_size=vocabulary,
            temperature=0,
            seed=seed,
        )
        reports.append(run_benchmark(Client(url, None), None, settings, lambda done, total: None))
    return reports[1:]  # The first may have compiled or tuned something.


def problems(rounds: Rounds) -> list[str]:
    """Why these rounds do not count: a server that did less work would look faster."""
    found = [f"failed: {cause}" for report in rounds for cause in report["failures"]]
    if not found and any(
        report["total_output_tokens"] != report["num_prompts"] * report["output_len"] for report in rounds
    ):
        found.append("the replies were not of the length asked for")
    if any(report["cached_input_tokens"] for report in rounds):
        found.append("prompts were read from a prefix cache")
    return list(dict.fromkeys(found))


def _median(rounds: Rounds, figure: str) -> float:
    return float(statistics.median(report[figure] for report in rounds))


def _cells(rounds: Rounds, baseline: Rounds) -> list[str]:
    if found := problems(rounds):
        return ["; ".join(found), "", "", "", ""]
    rate, rates = _median(rounds, "output_throughput"), [report["output_throughput"] for report in rounds]
    ratio = "" if problems(baseline) else f"{rate / _median(baseline, 'output_throughput'):.2f}"
    latencies = [f"{_median(rounds, f'median_{name}_ms'):.2f}" for name in ("ttft", "tpot")]
    return [f"{rate:.0f}", f"{min(rates):.0f} to {max(rates):.0f}", ratio, *latencies]


def print_table(results: dict[str, dict[Load, Rounds]]) -> None:
    """The first server is the baseline."""
    first = next(iter(results))
    rows, notes = [], []
    for load, baseline in results[first].items():
        for name, by_load in results.items():
            rows.append([*map(str, load), name, *_cells(by_load[load], baseline)])
            doubts = (doubt for report in by_load[load] for doubt in report["warnings"])
            notes += [f"{name}, {load.prompts} at once: {doubt}" for doubt in doubts]
    figures = ["Output tokens/s", "Range", f"Over {first}", "TTFT ms", "TPOT ms"]
    print("", markdown_table(["At once", "In", "Out", "Server", *figures], rows), sep="\n")
    for note in dict.fromkeys(notes):
        print(f"\n{note}")
