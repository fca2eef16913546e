"""Finds nybble's kernels in a profile of a running vLLM. Its log says only that layers were built."""

import gzip
import json
from pathlib import Path
from typing import Any

from benchmarks import servers

_TRACES = "*.pt.trace.json.gz"  # torch's names, one for each worker
_REQUEST = {"prompt": list(range(64)), "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def flags(folder: Path) -> list[str]:
    """Those that vLLM needs. It starts no profiler until asked."""
    config = {
        "profiler": "torch",
        "torch_profiler_dir": str(folder.resolve()),
        "torch_profiler_with_stack": False,
        "ignore_frontend": True,
    }
    return ["--profiler-config", json.dumps(config)]


def _record(url: str, folder: Path) -> list[dict[str, Any]]:
    """One worker's events."""
    earlier = set(folder.glob(_TRACES))
    servers.post(url, "/start_profile")
    servers.post(url, "/v1/completions", _REQUEST)
    servers.post(url, "/stop_profile")
    if not (traces := set(folder.glob(_TRACES)) - earlier):
        raise servers.NoFigureError(f"vLLM wrote no trace to {folder}")
    events: list[dict[str, Any]] = json.loads(gzip.decompress(min(traces).read_bytes()))["traceEvents"]
    return events


def describe(url: str, folder: Path) -> str:
    events = _record(url, folder)
    kernels = [event for event in events if event.get("cat") == "kernel"]
    own = [kernel for kernel in kernels if "nybble::" in kernel["name"]]
    if not own:
        raise servers.NoFigureError(f"none of the {len(kernels)} kernels in the trace is nybble's")
    # A kernel has the number of the call that launched it.
    replays = {event["args"]["correlation"] for event in events if "GraphLaunch" in event.get("name", "")}
    replayed = sum(kernel["args"]["correlation"] in replays for kernel in own)
    return (
        f"{len(own)} of a request's {len(kernels)} kernels were nybble's, {replayed} of them in CUDA graphs"
    )
