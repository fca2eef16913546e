"""How a run of calls is timed, and how its output is checked."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)

Call = Callable[[], torch.Tensor]

_CHECKED_ROWS = 256
_OPERATIONS_PER_BYTE = 250  # roughly what a GPU can do in the time that it takes to read one


@dataclass(frozen=True)
class Method:
    cold_bytes: int = 1 << 30  # read between two uses of a weight
    least_graph_bytes: int = 4 << 30  # over a millisecond's worth, which hides the graph's launch
    least_calls: int = 4
    most_calls: int = 128
    most_sets: int = 64
    warm_up_replays: int = 2
    replays: int = 7
    # A large batch reaches the GPU's power limit, and leaves its clock low for whatever is timed next.
    rest_seconds: float = 0.5

    def sets(self, set_bytes: int) -> int:
        return min(max(1, round(self.cold_bytes / set_bytes)), self.most_sets)

    def calls(self, call_bytes: float, call_operations: int) -> int:
        cost = max(call_bytes, call_operations / _OPERATIONS_PER_BYTE)
        return min(max(self.least_calls, math.ceil(self.least_graph_bytes / cost)), self.most_calls)


# Enough to compile every kernel and check every output. Its times mean nothing.
QUICK = Method(cold_bytes=0, least_graph_bytes=0, least_calls=1, warm_up_replays=0, replays=1, rest_seconds=0)


@dataclass(frozen=True)
class Timing:
    microseconds: float  # a call, in the median replay
    spread: float  # of the replays, as a fraction of the median
    output: torch.Tensor  # of the last call of the last replay


def time_calls(calls: Sequence[Call], method: Method, device: torch.device) -> Timing:
    replay = _replay_graph if device.type == "cuda" else _replay_on_host
    calls[0]()  # compiles and loads kernels, which a capture cannot do
    seconds, output = replay(calls, method.warm_up_replays + method.replays)
    seconds = seconds[method.warm_up_replays :]
    median = statistics.median(seconds)
    return Timing(1e6 * median / len(calls), (max(seconds) - min(seconds)) / median, output)


def _replay_graph(calls: Sequence[Call], replays: int) -> tuple[list[float], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            output = call()
    output.fill_(math.nan)  # the memory may hold an earlier, correct result
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]  # type: ignore[no-untyped-call]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)], output.clone()


def _replay_on_host(calls: Sequence[Call], replays: int) -> tuple[list[float], torch.Tensor]:
    seconds = []
    for _ in range(replays):
        start = time.perf_counter()
        for call in calls:
            output = call()
        seconds.append(time.perf_counter() - start)
    return seconds, output


def random_input(tokens: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(columns)
    return torch.randn(tokens, columns, device=device, generator=generator).to(dtype)


def checked_rows(tokens: int, device: torch.device) -> torch.Tensor:
    """Evenly spaced, with the first and the last."""
    return torch.linspace(0, tokens - 1, min(tokens, _CHECKED_ROWS), device=device).round().long()


def judge(timing: Timing, rows: torch.Tensor, expected: torch.Tensor, tolerance: float) -> dict[str, object]:
    """A result's fields. The error is the relative L2 error of `rows`; every row must be finite."""
    if not bool(timing.output.isfinite().all()):
        return {"status": "wrong", "reason": "the output is not finite"}
    difference = timing.output[rows].float() - expected
    error = math.sqrt(float(difference.square().sum() / expected.square().sum()))
    fields = {"microseconds": timing.microseconds, "spread": timing.spread, "error": error}
    if error > tolerance:
        return {"status": "wrong", "reason": f"the relative error is over {tolerance}", **fields}
    return {"status": "ok", **fields}


def settle(device: torch.device) -> None:
    """Frees cached memory. It raises if an error has spoilt the CUDA context, which ends the process."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
