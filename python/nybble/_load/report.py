"""Throughput and latency of a run, with the definitions and the names of `vllm bench serve`."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nybble._load.client import Run

_BUSY_CLIENT_SHARE = 0.9
_SHORT_RUN_SECONDS = 1  # Connecting fills most of a shorter run.


def summarize(run: Run, *, input_length: int, output_length: int) -> dict[str, Any]:
    """Failed requests count towards the duration and nothing else."""
    replies = [reply for reply in run.replies if not reply.failure]
    failures = Counter(reply.failure for reply in run.replies if reply.failure)
    input_tokens = sum(reply.usage.prompt_tokens or input_length for reply in replies)
    details = [reply.usage.prompt_tokens_details for reply in replies]
    counts = np.array([reply.usage.completion_tokens or len(reply.event_times) for reply in replies], int)
    output_tokens = int(counts.sum())
    first = np.array([reply.event_times[0] - reply.sent_at for reply in replies])
    last = np.array([reply.event_times[-1] - reply.sent_at for reply in replies])
    gaps = np.concatenate([[], *(np.diff(reply.event_times) for reply in replies)])
    return {
        "duration": run.seconds,
        "completed": len(replies),
        "failed": failures.total(),
        "failures": dict(failures.most_common()),
        "total_input_tokens": input_tokens,
        "cached_input_tokens": sum(detail.cached_tokens or 0 for detail in details if detail),
        "total_output_tokens": output_tokens,
        "total_events": sum(len(reply.event_times) for reply in replies),
        "request_throughput": len(replies) / run.seconds,
        "output_throughput": output_tokens / run.seconds,
        "total_token_throughput": (input_tokens + output_tokens) / run.seconds,
        **_statistics("ttft", first),
        **_statistics("tpot", (last - first)[counts > 1] / (counts[counts > 1] - 1)),
        **_statistics("itl", gaps),
        **_statistics("e2el", last),
        "client_cpu_share": run.cpu_seconds / run.seconds,
        "warnings": _doubts(run, output_length),
    }


def _statistics(name: str, seconds: ArrayLike) -> dict[str, float]:
    values = 1000 * np.asarray(seconds) if np.size(seconds) else np.array([math.nan])
    return {
        f"mean_{name}_ms": float(values.mean()),
        f"median_{name}_ms": float(np.median(values)),
        f"p99_{name}_ms": float(np.percentile(values, 99)),
    }


def _doubts(run: Run, output_length: int) -> list[str]:
    """Reasons why the figures may not mean what the user expects."""
    counts = [reply.usage.completion_tokens for reply in run.replies if not reply.failure]
    doubts = []
    if short := [count for count in counts if count and count < output_length]:
        doubts.append(
            f"{len(short)} of {len(counts)} replies had fewer than the {output_length} tokens asked for, "
            f"the shortest {min(short)}: the server may lack ignore_eos, or have too short a context"
        )
    if uncounted := sum(not count for count in counts):
        doubts.append(f"{uncounted} of {len(counts)} replies had no usage, so each event counts as one token")
    if run.seconds > _SHORT_RUN_SECONDS and run.cpu_seconds > _BUSY_CLIENT_SHARE * run.seconds:
        doubts.append("the benchmark itself kept a core busy, so the server may be faster than it shows")
    return doubts
