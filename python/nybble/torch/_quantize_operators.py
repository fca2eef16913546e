"""The custom operators behind `_quantize`. They check their own arguments, so compiled code raises alike.

`scaling` is empty for the MX formats, [global scale] for NVFP4, and [global scales, expert offsets,
blockscale offsets] for NVFP4 by expert.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Error
from nybble.torch import _backward, _checks, _launch

_TILE_ROWS, _TILE_COLUMNS = 128, 4


class _Format(NamedTuple):
    core: _core.BlockFormat
    block: int
    codes_per_byte: int
    code_dtypes: tuple[torch.dtype, ...]  # the first is written, and any is read
    scale_dtype: torch.dtype


_FP4 = (torch.uint8, torch.float4_e2m1fn_x2)
_FORMATS = {
    "nvfp4": _Format(_core.BlockFormat.NVFP4, 16, 2, _FP4, torch.float8_e4m3fn),
    "mxfp4": _Format(_core.BlockFormat.MXFP4, 32, 2, _FP4, torch.float8_e8m0fnu),
    "mxfp8": _Format(
        _core.BlockFormat.MXFP8, 32, 1, (torch.float8_e4m3fn, torch.uint8), torch.float8_e8m0fnu
    ),
}


class _Shape(NamedTuple):
    """The core's BlockScaledShape. Its sizes are repeated here because those of a fake tensor are symbols."""

    format: str
    columns: int
    swizzled: bool
    experts: int

    def core(self) -> _core.BlockScaledShape:
        return _core.BlockScaledShape(_FORMATS[self.format].core, self.columns, self.swizzled, self.experts)

    def of_scales(self, rows: int) -> tuple[int, int]:
        blocks = self.columns // _FORMATS[self.format].block
        if not self.swizzled:
            return rows, blocks
        groups = torch.sym_min(torch.sym_max(self.experts, 1), rows)  # type: ignore[no-untyped-call]
        tiles = (rows + groups * (_TILE_ROWS - 1)) // _TILE_ROWS
        return tiles * _TILE_ROWS, (blocks + _TILE_COLUMNS - 1) // _TILE_COLUMNS * _TILE_COLUMNS


@_launch.planner
def _plan_silu_and_mul(planner: _core.Planner, columns: int, dtype: torch.dtype) -> _core.SiluAndMul:
    return _core.SiluAndMul(planner, _launch.MAX_TOKENS, columns, _launch.DTYPES[dtype])


@_launch.planner
def _plan_quantize(
    planner: _core.Planner, shape: _Shape, dtype: torch.dtype, gated: bool, zeros: int
) -> _core.Quantize:
    return _core.Quantize(planner, _launch.MAX_TOKENS, shape.core(), _launch.DTYPES[dtype], gated, zeros)


@_launch.planner
def _plan_dequantize(planner: _core.Planner, shape: _Shape, dtype: torch.dtype) -> _core.Dequantize:
    return _core.Dequantize(planner, _launch.MAX_TOKENS, shape.core(), _launch.DTYPES[dtype])


def _rows_and_columns(values: Tensor) -> tuple[int, int]:
    return math.prod(values.shape[:-1]), math.prod(values.shape[-1:])


def _experts(scaling: list[Tensor]) -> int:
    return scaling[0].numel() if len(scaling) > 1 else 0


def _check_columns(name: str, values: Tensor, multiple: int) -> None:
    if values.dim() == 0 or values.shape[-1] == 0 or values.shape[-1] % multiple:
        raise Error(
            f"{name} must end in a dimension that {multiple} divides, not have shape {list(values.shape)}"
        )


def _checked_scaling(scaling: list[Tensor], device: torch.device) -> list[Tensor]:
    if len(scaling) == 1:
        _checks.argument("input_global_scale", scaling[0], device, (torch.float32,), [1] * scaling[0].dim())
    elif scaling:
        experts = _experts(scaling)
        _checks.argument("input_global_scale", scaling[0], device, (torch.float32,), [max(experts, 1)])
        for name, offsets in zip(("expert_offsets", "blockscale_offsets"), scaling[1:], strict=True):
            _checks.argument(name, offsets, device, (torch.int32,), [experts + 1])
    return [part.contiguous() for part in scaling]


def _quantized_view(
    codes: Tensor, scales: Tensor, scale_rows: int, scaling: list[Tensor]
) -> _core.BlockScaledView:
    addresses = [part.data_ptr() for part in scaling] + [0] * (3 - len(scaling))
    return _core.BlockScaledView(codes.data_ptr(), scales.data_ptr(), scale_rows, *addresses)


# These allocate an operator's outputs, and so also serve as its fake, whatever the arguments' shapes.


def _new_activated(values: Tensor) -> Tensor:
    return values.new_empty((*values.shape[:-1], _rows_and_columns(values)[1] // 2))


def _new_quantized(
    values: Tensor, scaling: list[Tensor], format: str, swizzled: bool, gated: bool, padded: int | None
) -> tuple[Tensor, Tensor]:
    rows, columns = _rows_and_columns(values)
    columns = max(padded, 0) if padded is not None else columns // 2 if gated else columns
    traits = _FORMATS[format]
    scales_shape = _Shape(format, columns, swizzled, _experts(scaling)).of_scales(rows)
    return (
        values.new_empty((rows, columns // traits.codes_per_byte), dtype=traits.code_dtypes[0]),
        values.new_empty(scales_shape, dtype=traits.scale_dtype),
    )


def _new_dequantized(
    codes: Tensor, scales: Tensor, scaling: list[Tensor], format: str, swizzled: bool, dtype: torch.dtype
) -> Tensor:
    columns = _rows_and_columns(codes)[1] * _FORMATS[format].codes_per_byte
    return codes.new_empty((*codes.shape[:-1], columns), dtype=dtype)


@torch.library.custom_op("nybble::_silu_and_mul", mutates_args=())
def silu_and_mul(values: Tensor) -> Tensor:
    _checks.dtype("input", values, _checks.FLOATS)
    _check_columns("input", values, 16 if values.is_cuda else 2)  # A GPU takes 8 of each half at a time.
    rows, columns = _rows_and_columns(values)
    planned = _plan_silu_and_mul(values.device, columns // 2, values.dtype)
    matrix, output = _launch.as_rows(values, rows, columns), _new_activated(values)
    views = _launch.view(matrix), _launch.view(output.view(rows, columns // 2))
    _launch.launch(planned, planned.run, values.device, rows, *views)
    return output


@torch.library.custom_op("nybble::_quantize", mutates_args=())
def quantize(
    values: Tensor, scaling: list[Tensor], format: str, swizzled: bool, gated: bool, padded: int | None
) -> tuple[Tensor, Tensor]:
    name = "input_tensor" if len(scaling) > 1 else "input"
    block, halves = _FORMATS[format].block, 2 if gated else 1
    _checks.dtype(name, values, _checks.FLOATS)
    _check_columns(name, values, halves * block)
    scaling = _checked_scaling(scaling, values.device)
    rows, columns = _rows_and_columns(values)
    width = columns // halves
    if padded is not None and (padded < width or padded % block):
        raise Error(f"padded_n must be a multiple of {block} and at least {width}, not {padded}")

    shape = _Shape(format, padded or width, swizzled, _experts(scaling))
    planned = _plan_quantize(values.device, shape, values.dtype, gated, shape.columns - width)
    matrix = _launch.as_rows(values, rows, columns)
    codes, scales = _new_quantized(values, scaling, format, swizzled, gated, padded)
    output = _quantized_view(codes, scales, len(scales), scaling)
    _launch.launch(planned, planned.run, values.device, rows, _launch.view(matrix), output)
    return codes, scales


@torch.library.custom_op("nybble::_dequantize", mutates_args=())
def dequantize(
    codes: Tensor, scales: Tensor, scaling: list[Tensor], format: str, swizzled: bool, dtype: torch.dtype
) -> Tensor:
    traits = _FORMATS[format]
    _checks.dtype("codes", codes, traits.code_dtypes)
    _check_columns("codes", codes, traits.block // traits.codes_per_byte)
    scaling = _checked_scaling(scaling, codes.device)
    rows, row_bytes = _rows_and_columns(codes)
    shape = _Shape(format, row_bytes * traits.codes_per_byte, swizzled, _experts(scaling))
    scale_rows, scale_columns = shape.of_scales(rows)
    if shape.experts and scales.dim() == 2:  # the offsets say which rows are used; vLLM allocates many more
        scale_rows = len(scales)
    _checks.argument(
        "scales", scales, codes.device, (traits.scale_dtype, torch.uint8), (scale_rows, scale_columns)
    )

    planned = _plan_dequantize(codes.device, shape, dtype)
    output = _new_dequantized(codes, scales, scaling, format, swizzled, dtype)
    codes, scales = (_launch.as_dense(part.view(torch.uint8)) for part in (codes, scales))
    quantized = _quantized_view(
        codes, scales, scale_rows - scale_rows % _TILE_ROWS if swizzled else rows, scaling
    )
    _launch.launch(
        planned, planned.run, codes.device, rows, quantized, _launch.view(output.view(rows, shape.columns))
    )
    return output


silu_and_mul.register_fake(_new_activated)
quantize.register_fake(_new_quantized)
dequantize.register_fake(_new_dequantized)
_backward.refuse_for(silu_and_mul)
