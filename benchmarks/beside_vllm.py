"""Serves one checkpoint with an installed vLLM and with nybble in turn, and compares speed and results."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import nybble
from benchmarks import agreement, kernel_trace, servers, throughput
from benchmarks.serving import Load, parse_load

_WITH_PLUGIN = "vLLM with the plug-in"
_SHARED_FLAGS = ["--no-enable-prefix-caching", "--kv-cache-dtype", "bfloat16"]
_ANNOUNCEMENT = "nybble runs"


class Contender(NamedTuple):
    name: str
    program: list[str]
    serve: list[str]  # its arguments


@dataclass
class Results:
    """By the server's name."""

    rounds: dict[str, dict[Load, throughput.Rounds]] = field(default_factory=dict)
    scores: dict[str, agreement.Scores] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting_failure(self, subject: str) -> Iterator[None]:
        try:
            yield
        except servers.NoFigureError as error:
            self.failures.append(f"{subject}: {error}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder that every server can load")
    parser.add_argument("loads", type=parse_load, nargs="*", metavar="AT_ONCE:INPUT:OUTPUT")
    parser.add_argument("--vllm", default="vllm", metavar="PROGRAM", help="it may be another environment's")
    parser.add_argument("--plugin", action="store_true", help="also run vLLM with --quantization nybble")
    parser.add_argument("--trace", action="store_true", help="count nybble's kernels in a profile of that")
    parser.add_argument("--start-together", action="store_true", help="start both vLLMs at once")
    parser.add_argument("--no-engine", action="store_true", help="leave out nybble's own server")
    parser.add_argument("--data", type=Path, metavar="FILE", help="text to compare log-probabilities on")
    parser.add_argument("--num-passages", type=int, default=32)
    parser.add_argument("--passage-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--waves", type=int, default=2, help="a round has this many times AT_ONCE requests")
    parser.add_argument("--nybble-flags", type=shlex.split, default=[], metavar="FLAGS")
    parser.add_argument("--vllm-flags", type=shlex.split, default=[], metavar="FLAGS")
    parser.add_argument("--start-seconds", type=float, default=1800, help="the longest wait for a server")
    parser.add_argument(
        "--output", type=Path, default=Path("build/beside-vllm"), help="for logs, and the raw figures"
    )
    arguments = parser.parse_intermixed_args()
    if min(arguments.rounds, arguments.waves, arguments.num_passages) < 1:
        parser.error("--rounds, --waves and --num-passages must be at least 1")
    if arguments.passage_tokens < 2:
        parser.error("--passage-tokens must be at least 2")
    if (arguments.trace or arguments.start_together) and not arguments.plugin:
        parser.error("--trace and --start-together need --plugin")
    if not (arguments.loads or arguments.data or arguments.trace):
        parser.error("there is nothing to measure without a load, --data or --trace")
    if not (arguments.checkpoint / "config.json").is_file():
        parser.error(f"{arguments.checkpoint} is not a folder with a config.json")
    return arguments


def list_groups(arguments: argparse.Namespace) -> list[list[Contender]]:
    """Servers that are up at once. vLLM is first: it is the baseline, and the likelier not to start."""
    serve = ["serve", str(arguments.checkpoint), *_SHARED_FLAGS]
    peers = [Contender("vLLM", [arguments.vllm], [*serve, *arguments.vllm_flags])]
    if arguments.plugin:
        profiling = kernel_trace.flags(arguments.output) if arguments.trace else []
        flags = [*arguments.vllm_flags, "--quantization", "nybble", *profiling]
        peers.append(Contender(_WITH_PLUGIN, [arguments.vllm], [*serve, *flags]))
    groups = [peers] if arguments.start_together else [[peer] for peer in peers]
    if not arguments.no_engine:
        own = Contender("nybble", [sys.executable, "-m", "nybble"], [*serve, *arguments.nybble_flags])
        groups.append([own])
    return groups


def print_plugin_layers(log: Path) -> None:
    lines = log.read_text(errors="replace").splitlines()
    layers = [line[line.index(_ANNOUNCEMENT) :] for line in lines if _ANNOUNCEMENT in line]
    if not layers:
        sys.exit(f"{log} does not say that nybble runs any layer")
    for layer in dict.fromkeys(layers):
        print(f"  - {layer}", flush=True)


def measure(
    contender: Contender,
    version: str,
    url: str,
    arguments: argparse.Namespace,
    passages: agreement.Passages,
    results: Results,
) -> None:
    name = contender.name
    config = json.loads((arguments.checkpoint / "config.json").read_text())
    vocabulary = config.get("text_config", config)["vocab_size"]

    def save(file: str, records: Iterable[dict[str, Any]]) -> None:
        identity = {"server": name, "version": version, "flags": contender.serve}
        with (arguments.output / file).open("a") as lines:
            lines.writelines(json.dumps(identity | record) + "\n" for record in records)

    by_load = {}
    for load in dict.fromkeys(arguments.loads):
        rounds = by_load[load] = throughput.time_rounds(
            url, load, vocabulary, arguments.rounds, arguments.waves
        )
        results.failures += [f"{name}, {load.prompts} at once: {why}" for why in throughput.problems(rounds)]
        save("rounds.jsonl", rounds)
    results.rounds[name] = by_load
    if passages:
        with results.noting_failure(f"{name}, log-probabilities"):
            results.scores[name] = agreement.score(url, passages)
            save("logprobs.jsonl", [results.scores[name]._asdict()])
    if name == _WITH_PLUGIN and arguments.trace:  # Last, since a profiler slows later launches.
        with results.noting_failure(f"{name}, trace"):
            print(f"  - {kernel_trace.describe(url, arguments.output)}", flush=True)


def run_group(
    group: list[Contender],
    version: str,
    arguments: argparse.Namespace,
    passages: agreement.Passages,
    results: Results,
) -> None:
    """None is timed until all are ready, and the others are then idle."""
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(servers.running([*program, *serve], arguments.output / f"{name}.log"))
            for name, program, serve in group
        ]
        urls = [server.wait_until_ready(arguments.start_seconds) for server in started]
        seconds = time.monotonic() - started[0].launched
        for contender, server, url in zip(group, started, urls, strict=True):
            command = shlex.join(contender.serve)
            print(f"- {contender.name}, {version}: `{command}`, ready in {seconds:.0f} s", flush=True)
            if contender.name == _WITH_PLUGIN:
                print_plugin_layers(server.log)
            measure(contender, version, url, arguments, passages, results)


def print_setting(arguments: argparse.Namespace) -> None:
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        print("- GPU and driver:", "; ".join(subprocess.check_output(query, text=True).splitlines()))
    switches = {name: value for name, value in os.environ.items() if name.startswith("VLLM_USE_")}
    print(
        "- Environment:", " ".join(f"{name}={value}" for name, value in (switches | servers.OFFLINE).items())
    )


def main() -> None:
    arguments = parse_arguments()
    try:
        sizes = arguments.num_passages, arguments.passage_tokens
        passages = (
            agreement.read_passages(arguments.data, arguments.checkpoint, *sizes) if arguments.data else []
        )
    except nybble.Error as error:
        sys.exit(str(error))
    arguments.output.mkdir(parents=True, exist_ok=True)
    print_setting(arguments)
    results = Results()
    try:
        for group in list_groups(arguments):
            run_group(group, servers.version_of(group[0].program), arguments, passages, results)
    finally:  # A server that does not start leaves the figures of those before it.
        if any(results.rounds.values()):
            print(
                f"\nMedians of {arguments.rounds} rounds, each of {arguments.waves} waves of greedy requests."
            )
            throughput.print_table(results.rounds)
        if results.scores:
            print(f"\n{len(passages)} passages of {len(passages[0])} tokens, from {arguments.data}.")
            agreement.print_tables(results.scores)
    if results.failures:
        sys.exit("\n".join(["Some figures are missing:", *results.failures]))


if __name__ == "__main__":
    main()
