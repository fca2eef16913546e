"""Serves one checkpoint with nybble and with an installed vLLM in turn, and times both with one client."""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.serving import Load, parse_load
from nybble._load.benchmark import Settings, run_benchmark
from nybble._load.client import Client

_BASELINE = "vLLM"
_WITH_PLUGIN = "vLLM with the plug-in"
_SHARED_FLAGS = ["--no-enable-prefix-caching", "--kv-cache-dtype", "bfloat16"]

Rounds = list[dict[str, Any]]  # the client's reports


class Contender(NamedTuple):
    name: str
    program: list[str]
    flags: list[str]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder that both can load")
    parser.add_argument("loads", type=parse_load, nargs="+", metavar="AT_ONCE:INPUT:OUTPUT")
    parser.add_argument("--vllm", default="vllm", metavar="PROGRAM", help="it may be another environment's")
    parser.add_argument("--plugin", action="store_true", help="also time vLLM with --quantization nybble")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--waves", type=int, default=2, help="a round has this many times AT_ONCE requests")
    parser.add_argument("--nybble-flags", type=shlex.split, default=[], metavar="FLAGS")
    parser.add_argument("--vllm-flags", type=shlex.split, default=[], metavar="FLAGS")
    parser.add_argument("--start-seconds", type=float, default=1800, help="the longest wait for a server")
    parser.add_argument(
        "--output", type=Path, default=Path("build/beside-vllm"), help="for logs, and every round's figures"
    )
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.waves) < 1:
        parser.error("--rounds and --waves must be at least 1")
    if not (arguments.checkpoint / "config.json").is_file():
        parser.error(f"{arguments.checkpoint} is not a folder with a config.json")
    return arguments


def time_rounds(url: str, load: Load, arguments: argparse.Namespace) -> Rounds:
    """Every server gets the same prompts."""
    config = json.loads((arguments.checkpoint / "config.json").read_text())
    reports = []
    for seed in range(1 + arguments.rounds):
        settings = Settings(
            endpoint="/v1/completions",
            input_len=load.input_length,
            output_len=load.output_length,
            num_prompts=load.prompts * arguments.waves,
            request_rate=float("inf"),
            max_concurrency=load.prompts,
            tokenizer=None,
            vocab_size=config.get("text_config", config)["vocab_size"],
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


def measure(contender: Contender, arguments: argparse.Namespace) -> dict[Load, Rounds]:
    serve = ["serve", str(arguments.checkpoint), *_SHARED_FLAGS, *contender.flags]
    version, log = servers.version_of(contender.program), arguments.output / f"{contender.name}.log"
    print(f"- {contender.name}, {version}: `{shlex.join(serve)}`", end="", flush=True)
    with servers.running([*contender.program, *serve], log, arguments.start_seconds) as (url, seconds):
        print(f", ready in {seconds:.0f} s", flush=True)
        if contender.name == _WITH_PLUGIN and "nybble runs" not in log.read_text(errors="replace"):
            sys.exit(f"{log} does not say that nybble runs any layer")
        results = {load: time_rounds(url, load, arguments) for load in dict.fromkeys(arguments.loads)}
    identity = {"server": contender.name, "version": version, "flags": serve}
    with (arguments.output / "rounds.jsonl").open("a") as records:
        records.writelines(json.dumps(identity | one) + "\n" for rounds in results.values() for one in rounds)
    return results


def median(rounds: Rounds, figure: str) -> float:
    return float(statistics.median(report[figure] for report in rounds))


def cells(rounds: Rounds, baseline: Rounds) -> list[str]:
    if found := problems(rounds):
        return ["; ".join(found), "", "", "", ""]
    rate, rates = median(rounds, "output_throughput"), [report["output_throughput"] for report in rounds]
    ratio = "" if problems(baseline) else f"{rate / median(baseline, 'output_throughput'):.2f}"
    latencies = [f"{median(rounds, f'median_{name}_ms'):.2f}" for name in ("ttft", "tpot")]
    return [f"{rate:.0f}", f"{min(rates):.0f} to {max(rates):.0f}", ratio, *latencies]


def print_table(results: dict[str, dict[Load, Rounds]]) -> None:
    headings = [
        "At once",
        "In",
        "Out",
        "Server",
        "Output tokens/s",
        "Range",
        "Over vLLM",
        "TTFT ms",
        "TPOT ms",
    ]
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    notes = []
    for load, baseline in results[_BASELINE].items():
        for name, by_load in results.items():
            print(f"| {' | '.join([*map(str, load), name, *cells(by_load[load], baseline)])} |")
            doubts = (doubt for report in by_load[load] for doubt in report["warnings"])
            notes += [f"{name}, {load.prompts} at once: {doubt}" for doubt in doubts]
    for note in dict.fromkeys(notes):
        print(f"\n{note}")


def print_setting(arguments: argparse.Namespace) -> None:
    print(f"Medians of {arguments.rounds} rounds, each of {arguments.waves} waves of greedy requests.\n")
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        print("- GPU and driver:", "; ".join(subprocess.check_output(query, text=True).splitlines()))
    switches = {name: value for name, value in os.environ.items() if name.startswith("VLLM_USE_")}
    print(
        "- Environment:", " ".join(f"{name}={value}" for name, value in (switches | servers.OFFLINE).items())
    )


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    # vLLM first: it is the likelier not to start.
    contenders = [Contender(_BASELINE, [arguments.vllm], arguments.vllm_flags)]
    if arguments.plugin:
        flags = [*arguments.vllm_flags, "--quantization", "nybble"]
        contenders.append(Contender(_WITH_PLUGIN, [arguments.vllm], flags))
    contenders.append(Contender("nybble", [sys.executable, "-m", "nybble"], arguments.nybble_flags))
    print_setting(arguments)
    results = {contender.name: measure(contender, arguments) for contender in contenders}
    print_table(results)
    if any(problems(rounds) for by_load in results.values() for rounds in by_load.values()):
        sys.exit("Some cells have no figure.")


if __name__ == "__main__":
    main()
