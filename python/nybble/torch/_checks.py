"""Checks on users' tensors, so that a wrong one raises an `Error` that names it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch

from nybble._core import Error

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)

_Value = TypeVar("_Value")


def choice(name: str, value: object, choices: Mapping[str, _Value]) -> _Value:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return choices[value]


def tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise Error(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise Error(f"{name} must be a dense tensor")
    if value.device.type not in ("cpu", "cuda"):
        raise Error(f"{name} must be on the CPU or a CUDA device, not on {value.device}")
    return value


def tensors(**values: object) -> list[torch.Tensor]:
    return [tensor(name, value) for name, value in values.items()]


def argument(
    name: str, value: torch.Tensor, on: torch.device, allowed: Sequence[torch.dtype], expected: Sequence[int]
) -> None:
    device(name, value.device, on)
    dtype(name, value, allowed)
    shape(name, value.shape, expected)


def dtype(name: str, value: torch.Tensor, allowed: Sequence[torch.dtype]) -> None:
    if value.dtype not in allowed:
        raise Error(f"{name} must be {' or '.join(map(str, allowed))}, not {value.dtype}")


def shape(name: str, actual: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(actual) != tuple(expected):
        raise Error(f"{name} must have shape {list(expected)}, not {list(actual)}")


def device(name: str, actual: torch.device, expected: torch.device) -> None:
    if actual != expected:
        raise Error(f"{name} must be on device {expected}, not on {actual}")


def rows(name: str, matrix: torch.Tensor) -> None:
    """Rows may have gaps between them, as a slice of a wider matrix does."""
    count, columns = matrix.shape
    scattered = count > 0 and columns > 1 and matrix.stride(1) != 1
    if scattered or (count > 1 and matrix.stride(0) < columns):
        raise Error(
            f"{name} must have contiguous rows that do not overlap, not strides {list(matrix.stride())}; "
            "call .contiguous() on it"
        )


def host_floats(name: str, value: object, expected: Sequence[int]) -> torch.Tensor:
    """A float32 copy on the host of a small tensor on any device."""
    values = tensor(name, value)
    dtype(name, values, (*FLOATS, torch.float64))
    shape(name, values.shape, expected)
    return values.detach().to("cpu", torch.float32)
