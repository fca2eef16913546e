"""The memory and stream that the core borrows from torch for one call."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol, TypeVar

import torch

from nybble import _core

# Planning for more costs nothing, but kernels number a call's (token, expert) pairs in 32 bits.
MAX_TOKENS = 2**24

ALIGNMENT = 256  # of the core's memory; torch's host allocator gives less
GPU_ROW_ALIGNMENT = 16  # GPU kernels move this many bytes at a time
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


def has_aligned_rows(matrix: torch.Tensor) -> bool:
    """Whether every row starts where its device's kernels can read it."""
    if not matrix.is_cuda:
        return True
    row_bytes = matrix.stride(0) * matrix.element_size() if len(matrix) > 1 else 0
    return matrix.data_ptr() % GPU_ROW_ALIGNMENT == 0 and row_bytes % GPU_ROW_ALIGNMENT == 0


def as_rows(values: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """`values` as a matrix for `view`. It is copied only if its strides or address allow nothing else."""
    matrix = values.reshape(rows, columns)
    if matrix.stride(1) == 1 and matrix.stride(0) >= columns and has_aligned_rows(matrix):
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def as_dense(values: torch.Tensor) -> torch.Tensor:
    """`values` for a kernel that takes only their address: without gaps, and aligned as a row is."""
    if values.is_contiguous() and not (values.is_cuda and values.data_ptr() % GPU_ROW_ALIGNMENT):
        return values
    return values.clone(memory_format=torch.contiguous_format)


def planner(plan: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """Turns plan(planner, *problem) into a function of (device, *problem) that remembers its plans."""

    @functools.lru_cache(maxsize=256)
    def cached(device: torch.device, *problem: Hashable) -> tuple[_Plan, bool]:
        with planning(device) as core_planner:
            return plan(core_planner, *problem), core_planner.may_launch

    def remembered(device: torch.device, *problem: Hashable) -> _Plan:
        planned, checked = cached(device, *problem)
        if checked or _is_capturing(device):
            return planned
        cached.cache_clear()  # it was planned during a capture, and its kernels can now be checked
        return cached(device, *problem)[0]

    return remembered


def _is_capturing(device: torch.device) -> bool:
    with made_current(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def planning(device: torch.device) -> Iterator[_core.Planner]:
    """A plan holds nothing on the device, so it may be made during a capture. Only checks cannot run then."""
    with made_current(device):
        core_planner = _core_planner(device)
        core_planner.may_launch = not _is_capturing(device)
        known = core_planner.failures
        yield core_planner
    for failure in core_planner.failures:
        if failure not in known:
            warnings.warn(failure, stacklevel=1)


@functools.cache
def _core_planner(device: torch.device) -> _core.Planner:
    if device.type == "cuda":
        return _core.Planner("cuda")
    return _core.Planner("reference" if _core.why_unavailable("cpu") else "cpu")


def launch(
    planned: Planned, run: Callable[..., None], device: torch.device, tokens: int, *arguments: object
) -> None:
    """Calls run(*arguments, launch). What the arguments point to must live until this returns."""
    address = 0
    if workspace_bytes := planned.workspace_bytes(tokens):
        # It is freed while the kernels may still run: torch reuses it only for later work on the same stream.
        workspace = torch.empty(workspace_bytes + ALIGNMENT, dtype=torch.uint8, device=device)
        address = aligned_address(workspace)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    with made_current(device):
        run(*arguments, _core.Launch(stream, address, workspace_bytes))
