"""The options for loading a model, as the table in nybble/engine/option_table.cpp lists them.

Their types are checked here, so that a wrong one raises an `Error` that names it. The engine checks their
values. An option that is None takes its default.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nybble import _arguments, _core
from nybble._core import Error
from nybble._reports import Option
from nybble._speculation import Speculation

TABLE = {option["name"]: option for option in _core.option_table()}

Options = Mapping[str, Any]  # values by name


class EngineOptions(_core.EngineOptions):
    """They can be pickled, for the other ranks."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self._values = values
        self.device: str = values.get("device", "auto")

    def changed(self, **values: Any) -> "EngineOptions":
        return EngineOptions(**self._values | values)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(EngineOptions, **self._values), ()


def taken_by(command: str) -> list[Option]:
    return [option for option in TABLE.values() if command in option["commands"]]


def for_engine(given: Options, *, only_to_plan: bool = False) -> EngineOptions:
    """Passes over the options that are for the checkpoint."""
    options = _checked(given, "engine")
    # The engine would say the same, but only after the weights have been downloaded.
    if not only_to_plan and (reason := _core.why_unavailable(options.get("device", "auto"))):
        raise Error(reason)
    return EngineOptions(**options)


def for_model(given: Options) -> dict[str, Any]:
    """The keywords of `_core.Model`."""
    return _checked(given, "model")


def _checked(given: Options, part: str) -> dict[str, Any]:
    return {
        name: _CHECKS[TABLE[name]["type"]](name, value)
        for name, value in given.items()
        if TABLE[name]["part"] == part and value is not None
    }


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "flag": _arguments.flag,
    "integer": _arguments.integer,
    "number": _arguments.number,
    "text": _arguments.text,
    "kernels": _arguments.kernel_choices,
    "speculation": lambda name, value: Speculation.read(name, value).for_core(),
}
