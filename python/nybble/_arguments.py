"""Type checks on users' arguments, so that a wrong one raises an `Error` that names it.

The engine checks their values.
"""

import numbers
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from nybble._core import Error

_INT32_LIMIT = 2**31


def integer(name: str, value: Any, *, any_size: bool = False) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise Error(f"{name} must be an integer, not {type(value).__name__}") from None
    if not any_size and abs(result) >= _INT32_LIMIT:
        raise Error(f"{name} {result} is out of range")
    return result


def number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise Error(f"{name} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise Error(f"{name} is out of range") from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise Error(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Error(f"{name} must be a string, not {type(value).__name__}")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise Error(f"{name} is not valid UTF-8 text")
    return value


def texts(**values: Any) -> dict[str, str]:
    """Leaves out those that are None."""
    return {name: text(name, value) for name, value in values.items() if value is not None}


def as_list(name: str, value: Any) -> list[Any]:
    """Takes NumPy arrays and torch tensors too."""
    items = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise Error(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def token_ids(name: str, value: Any) -> list[int]:
    items = as_list(name, value)
    # A call for each token would delay a long prompt's first one, so it is made only to word an error.
    with suppress(TypeError, OverflowError):
        return array("i", items).tolist()
    return [integer("token id", token) for token in items]


def messages(value: Any) -> Sequence[Mapping[str, Any]]:
    items = as_list("messages", value)
    if not items:
        raise Error("messages is empty")
    for index, message in enumerate(items):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f"messages[{index}] must be a dict such as {{'role': 'user', 'content': 'Hello'}}")
        if message.get("content") is None and "tool_calls" not in message:
            raise Error(f"messages[{index}] has no content")
    return items


def kernel_choices(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise Error(f"{name} must be a dict from operation to kernel name, not {type(value).__name__}")
    return {text("an operation", operation): text("a kernel", kernel) for operation, kernel in value.items()}
