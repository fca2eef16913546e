"""The memory and stream that the core borrows from torch for one call."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import torch

from nybble import _core

# Planning for more costs nothing, but kernels number a call's (token, expert) pairs in 32 bits.
MAX_TOKENS = 2**24

ALIGNMENT = 256  # of the core's memory; torch's host allocator gives less
DTYPES = {
    torch.float32: _core.DType.FLOAT32,
    torch.bfloat16: _core.DType.BFLOAT16,
    torch.float16: _core.DType.FLOAT16,
}

_Plan = TypeVar("_Plan")


class Planned(Protocol):
    def workspace_bytes(self, tokens: int, /) -> int: ...


def made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def aligned_address(memory: torch.Tensor) -> int:
    address = memory.data_ptr()
    return address + -address % ALIGNMENT


def view(matrix: torch.Tensor) -> _core.MatrixView:
    rows, columns = matrix.shape
    row_stride = matrix.stride(0) if rows > 1 else columns  # torch gives a single row any stride
    return _core.MatrixView(matrix.data_ptr(), DTYPES[matrix.dtype], rows, columns, row_stride)


def as_rows(values: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """`values` as a matrix that `view` can describe. It is copied only if its strides allow nothing else."""
    matrix = values.reshape(rows, columns)
    return matrix if matrix.stride(1) == 1 and matrix.stride(0) >= columns else matrix.contiguous()


def planner(plan: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """Turns plan(device name, *problem) into a function of (device, *problem) that remembers its plans."""

    @functools.lru_cache(maxsize=256)
    def cached(device: torch.device, *problem: Hashable) -> _Plan:
        with made_current(device):
            return plan("cuda" if device.type == "cuda" else _host_device(), *problem)

    return cached


def _host_device() -> str:
    return "reference" if _core.why_unavailable("cpu") else "cpu"


def launch(
    planned: Planned, run: Callable[..., None], device: torch.device, tokens: int, *arguments: object
) -> None:
    """Calls run(*arguments, launch). What the arguments point to must live until this returns."""
    workspace_bytes = planned.workspace_bytes(tokens)
    # It is freed while the kernels may still run: torch reuses it only for later work on the same stream.
    workspace = torch.empty(workspace_bytes + ALIGNMENT, dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    with made_current(device):
        run(*arguments, _core.Launch(stream, aligned_address(workspace), workspace_bytes))
