"""Times the steps of `nybble.LLM` on generated weights: by load, prompt and sampling settings."""

import argparse
import collections
import itertools
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import nybble
from benchmarks.report import markdown_table

_FILTERS = {"top_k": 20, "top_p": 0.95}  # Qwen3's own
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.05}
# The first is the baseline. Greedy decoding is none: generated weights then repeat a token, and its experts.
_SAMPLING: dict[str, dict[str, Any]] = {
    "Temperature 1": {},
    "Top-k and top-p": _FILTERS,
    "Top-p alone": {"top_p": 0.95},
    "Top-k, top-p and penalties": _FILTERS | _PENALTIES,
    "Five log-probabilities": {"logprobs": 5},
}
_UNTIMED_STEPS = 8


class Steps:
    """The `llm` must cache prefixes, so that it reads each stream's prompt only once."""

    def __init__(self, llm: nybble.LLM, context: int) -> None:
        self._llm, self._context = llm, context
        self._vocabulary = range(llm.logits([0]).shape[1])
        self._random = random.Random(0)
        self._prompts: list[list[int]] = []

    def decode(self, streams: int, tokens: int, **settings: Any) -> None:
        while len(self._prompts) < streams:
            self._prompts.append(self._new_prompt(self._context))
        sampling: list[Any] = [
            settings | {"max_tokens": tokens, "ignore_eos": True, "temperature": 1, "seed": seed}
            for seed in range(streams)
        ]
        self._llm.generate(self._prompts[:streams], sampling, use_tqdm=False)

    def step_microseconds(self, streams: int, steps: int, **settings: Any) -> float:
        """From the difference between a long reply and a short one."""
        self.decode(streams, 3, **settings)
        long = _seconds(lambda: self.decode(streams, _UNTIMED_STEPS + steps, **settings))
        return 1e6 * (long - _seconds(lambda: self.decode(streams, _UNTIMED_STEPS, **settings))) / steps

    def first_token_milliseconds(self, length: int) -> float:
        prompt = self._new_prompt(length)
        return 1e3 * _seconds(lambda: self._llm.generate(prompt, max_tokens=1))

    def _new_prompt(self, length: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=length)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timeline(work: Callable[[], object], steps_from_end: int) -> list[tuple[str, int, float]]:
    """One step's kernels, with their counts and mean µs. Kernels overlap, so each is charged the time from
    the end of the one before to its own end. Two with one name are told apart by the one before."""
    import torch  # Only for its profiler.

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    ends = sorted(
        (event.time_range.end, found[1])
        for event in profile.events()
        if (found := re.search(r"(\w+)_kernel\b", event.name))
    )
    starts = [index for index, (_, name) in enumerate(ends) if name == "embedding"] + [len(ends)]
    step = ends[starts[-steps_from_end - 2] : starts[-steps_from_end - 1]]
    times = collections.defaultdict(list)
    for (start, before), (end, name) in itertools.pairwise(step):
        times[before, name].append(end - start)
    return [(name, len(each), statistics.mean(each)) for (_, name), each in times.items()]


def _print_timeline(title: str, kernels: list[tuple[str, int, float]]) -> None:
    print(f"\n{title}:", ", ".join(f"{name} {count} x {mean:.1f}" for name, count, mean in kernels))


def _print_times(steps: Steps, arguments: argparse.Namespace) -> None:
    rounds = range(arguments.rounds)
    settings = list(_SAMPLING.items())[: None if arguments.sampling else 1]
    rows = []
    for streams in arguments.streams:
        by_round = [
            [steps.step_microseconds(streams, arguments.steps, **each) for _, each in settings]
            for _ in rounds
        ]
        first, *others = (statistics.median(column) for column in zip(*by_round, strict=True))
        rows.append([str(streams), f"{first:.0f}", *(f"{other / first - 1:+.1%}" for other in others)])
    print(markdown_table(["Streams", *(name for name, _ in settings)], rows), flush=True)
    for length in arguments.prompts:
        steps.first_token_milliseconds(length)
        median = statistics.median(steps.first_token_milliseconds(length) for _ in rounds)
        print(f"\nThe first token after {length}: {median:.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a built-in config, or a folder with a config.json")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--prompts", type=int, nargs="*", default=[128, 1024, 8192], help="their lengths")
    parser.add_argument("--sampling", action="store_true", help="also time filters and penalties")
    parser.add_argument("--timeline", action="store_true", help="also say where a GPU's time goes")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    most = max(arguments.streams)
    with nybble.LLM(
        arguments.model, arguments.device, load_format="dummy", max_num_seqs=most, enable_prefix_caching=True
    ) as llm:
        steps = Steps(llm, arguments.context)
        _print_times(steps, arguments)
        if not arguments.timeline:
            return
        for streams in arguments.streams:  # Last, since a profiler slows later launches.
            _print_timeline(f"{streams} streams", timeline(partial(steps.decode, streams, _UNTIMED_STEPS), 2))
        for length in arguments.prompts:
            _print_timeline(
                f"A prompt of {length}", timeline(partial(steps.first_token_milliseconds, length), 0)
            )


if __name__ == "__main__":
    main()
