"""What would let a model fit with the context that is wanted. Each remedy is found by planning with it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nybble import _core
from nybble._checkpoint import USUAL_RANKS
from nybble._core import Error
from nybble._plan import Planner
from nybble._reports import Plan

# Those that cost the least accuracy come first.
_SAVINGS = {
    "gpu_memory_utilization": 0.97,
    "kv_cache_dtype": "fp8",
    "quantize_head": "fp8",
    "quantize": "nvfp4",
}
_MOST_GPUS = 3


@dataclass(frozen=True)
class Remedy:
    options: dict[str, Any]  # to add, or to change
    max_model_len: int  # that `serve` then has


def remedies(planner: Planner, plan: Plan, wanted: int) -> list[Remedy]:
    """Options, then offloading, then more of the same GPU, and then other GPUs. Some may fall short."""
    found = []
    longest = _longest(planner, {})
    if planner.options.get("max_model_len") and (length := min(longest, wanted)):
        found.append(Remedy({"max_model_len": length}, length))
    if longest >= wanted:  # Only that option was in the way.
        return found
    found += _savings(planner, longest, wanted)
    if plan["device"]["backend"] == "cuda":
        offloading = {"offload_experts": True}
        if longest == 0 and (length := _longest(planner, offloading)):  # It is too slow to buy context.
            found.append(Remedy(offloading, length))
        found += _more_gpus(planner, plan, longest, wanted)
        found += itertools.islice(_larger_gpus(planner, plan, longest, wanted), _MOST_GPUS)
    return found


def _longest(planner: Planner, changes: dict[str, Any]) -> int:
    try:
        capacity = planner.changed(max_model_len=None, context=None, **changes).capacity()
    except Error:  # The model or the device cannot take those options.
        return 0
    return capacity["max_model_len"] if capacity else 0


def _savings(planner: Planner, longest: int, wanted: int) -> Iterator[Remedy]:
    """The mildest options that reach `wanted`, or come nearest; and before them, what less will give."""
    # Until a model fits at all, no one saving shows a gain. So start from all, and drop the needless.
    options = {name: value for name, value in _SAVINGS.items() if _is_saving(planner, name, value)}
    goal = min(wanted, _longest(planner, options))
    if goal <= longest:
        return
    for name in reversed(list(options)):
        fewer = {other: value for other, value in options.items() if other != name}
        for milder in [fewer, *([options | {name: "fp8"}] if options[name] == "nvfp4" else [])]:
            if _longest(planner, milder) >= goal:
                options = milder
                break
    for count in range(1, len(options) + 1):
        first = dict(itertools.islice(options.items(), count))
        if (length := _longest(planner, first)) > longest:
            yield Remedy(first, longest := length)


def _is_saving(planner: Planner, name: str, value: Any) -> bool:
    given = planner.options.get(name)
    if name == "gpu_memory_utilization":
        return bool((given or 0) < value)
    if given not in (None, "auto", "bf16", "bfloat16") and (name, given) != ("quantize", "fp8"):
        return False
    try:
        planner.changed(**{name: value}).capacity()
    except Error:
        return False
    return True


def _more_gpus(planner: Planner, plan: Plan, longest: int, wanted: int) -> Iterator[Remedy]:
    for ranks in USUAL_RANKS:
        if ranks > plan["tensor_parallel_size"] and longest < wanted:
            options = {"tensor_parallel_size": ranks}
            if (length := _longest(planner, options)) > longest:
                yield Remedy(options, longest := length)


def _larger_gpus(planner: Planner, plan: Plan, longest: int, wanted: int) -> Iterator[Remedy]:
    """From the smallest. Of those that fall short, only the first that is any better."""
    least = max(plan["device"]["memory_bytes"], plan["weight_bytes"])
    memories = {name: _core.describe_device(name)["memory_bytes"] for name in _core.device_presets()}
    enough = min(longest + 1, wanted)
    for name in sorted(memories, key=memories.__getitem__):
        if memories[name] <= least:
            continue
        length = _longest(planner, {"device": name, "memory": None, "cuda": None, "built_for": None})
        if length >= enough:
            enough = wanted
            yield Remedy({"device": name}, length)
