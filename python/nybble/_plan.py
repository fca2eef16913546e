"""What an engine would run, worked out from a model's config files alone."""

import inspect
import os
from dataclasses import dataclass
from typing import Any

from nybble import _arguments, _core, _options
from nybble._checkpoint import Configs
from nybble._core import Error
from nybble._reports import Capacity, Plan, RankMemory
from nybble._serving_limits import serving_limits

_MOST_GIBIBYTES = 1 << 16


def plan(
    model: str | os.PathLike[str],
    device: str = "auto",
    *,
    cuda: str | None = None,
    built_for: str | None = None,
    memory: float | None = None,
    context: int | None = None,
    **options: Any,
) -> Plan:
    """The dictionary that `nybble plan --json` prints. No weights are read or downloaded.

    Args:
        device: "auto", "cpu", "cuda", or a GPU that need not be here, such as "rtx-5090".
        cuda: for such a GPU, the toolkit that nybble was built with, such as "12.8".
        built_for: for such a GPU, the architectures that it was built for, such as "80;90a-real".
        memory: the device's memory in GiB, in place of its own.
        context: the length of request to give the capacity and speed for, in place of several.

    The other arguments are those of `LLM`. A model too large for the device still gets its plan, with
    `fits` false. Some types that the engine cannot run get a plan of their MoE and linear layers, with `runs`
    false. Any other type is refused.
    """
    if unknown := options.keys() - _SIGNATURE.parameters.keys():
        raise TypeError(f"plan() got an unexpected keyword argument {min(unknown)!r}")
    question = {"cuda": cuda, "built_for": built_for, "memory": memory, "context": context}
    return Planner.open(model, device, **question, **options).plan()


@dataclass(frozen=True)
class Planner:
    """Plans one model as often as needed, from one copy of its config files."""

    configs: Configs
    options: dict[str, Any]  # the keywords of `plan`

    @staticmethod
    def open(model: str | os.PathLike[str], device: str, **options: Any) -> "Planner":
        options["device"] = _arguments.text("device", "auto" if device is None else device).lower()
        return Planner(Configs(model, **_of_table(options)), options)

    def changed(self, **options: Any) -> "Planner":
        return Planner(self.configs, self.options | options)

    def plan(self) -> Plan:
        report = self.for_engine()
        if report["runs"]:
            report["capacity"] = self.capacity(with_speed=True)
        if (ranks := report["tensor_parallel_size"]) > 1:
            others = (self.for_engine(rank=rank) for rank in range(1, ranks))
            report["ranks"] = [_memory_of(share) for share in (report, *others)]
        return report

    def capacity(self, *, with_speed: bool = False) -> Capacity | None:
        """What `serve` would hold, if it started now with these options."""
        device = _core.describe_device(self.options["device"])
        device["memory_bytes"] = self._memory_bytes() or device["memory_bytes"]
        defaults = {
            option["name"]: option["command_defaults"]["serve"]
            for option in _options.TABLE.values()
            if "serve" in option["command_defaults"]
        }
        server = self.changed(**defaults | serving_limits(device, {}))
        return server.for_engine(with_free_memory_only=True, with_speed=with_speed)["capacity"]

    def for_engine(
        self, *, with_free_memory_only: bool = False, with_speed: bool = False, rank: int = 0
    ) -> Plan:
        """Of an engine with just these options, as `run` would start."""
        options, context = _of_table(self.options), self.options.get("context")
        return _core.plan(
            self.configs.folder,
            _options.for_engine(options, only_to_plan=True),
            cuda=self._text("cuda"),
            built_for=self._text("built_for"),
            memory_bytes=self._memory_bytes(),
            with_free_memory_only=with_free_memory_only,
            with_speed=with_speed,
            context=None if context is None else _arguments.integer("context", context),
            rank=rank,
            **_options.for_model(options),
            **self.configs.drafter_options,
        )

    def _text(self, name: str) -> str | None:
        return None if self.options.get(name) is None else _arguments.text(name, self.options[name])

    def _memory_bytes(self) -> int | None:
        if self.options.get("memory") is None:
            return None
        memory = _arguments.number("memory", self.options["memory"])
        if not 2**-10 <= memory <= _MOST_GIBIBYTES:
            raise Error(f"memory is in GiB, and must be from 0.001 to {_MOST_GIBIBYTES}, not {memory:g}")
        return round(memory * 2**30)


def _memory_of(share: Plan) -> RankMemory:
    return {
        "weight_bytes": share["weight_bytes"],
        "activation_bytes": share["activation_bytes"],
        "kv_bytes_per_token": share["kv_bytes_per_token"],
    }


def _of_table(options: _options.Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in _options.TABLE}


def _signature() -> inspect.Signature:
    """With the table's options in place of `**options`, so that `help` lists them."""
    written = inspect.signature(plan)
    keywords = [
        inspect.Parameter(option["name"], inspect.Parameter.KEYWORD_ONLY, default=option["default"])
        for option in _options.taken_by("plan")
        if option["name"] not in written.parameters
    ]
    return written.replace(parameters=[*list(written.parameters.values())[:-1], *keywords])


_SIGNATURE = plan.__signature__ = _signature()  # type: ignore[attr-defined]
