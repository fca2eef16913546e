"""Activation quantisers and their inverses. Those for NVFP4 have vLLM's names and arguments.

A quantiser takes [..., K] as M rows and returns codes [M, K/2] (MXFP8: [M, K]) and block scales. Swizzled
scales are in the 128x4 layout, with M rounded up to 128 and the blocks of a row to 4; padding is zero.
"""

import math

import torch
from torch import Tensor

from nybble import _arguments
from nybble._core import Error
from nybble.torch import _checks
from nybble.torch import _quantize_operators as operators


def silu_and_mul(input: Tensor) -> Tensor:
    """SiLU(gate) · up, for `input` [..., 2K] whose first half is the gate. It is rounded once."""
    output: Tensor = operators.silu_and_mul(_checks.tensor("input", input))
    return output


def scaled_fp4_quant(
    input: Tensor,
    input_global_scale: Tensor,
    is_sf_swizzled_layout: bool = True,
    backend: str = "none",
    padded_n: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises to NVFP4: uint8 codes, and a float8_e4m3fn scale for each 16 columns.

    Args:
        input_global_scale: one float32, about 6 · 448 over the tensor's largest magnitude.
        backend: which of vLLM's products will read the result. "trtllm" is refused for 32 rows or fewer.
        padded_n: a larger K for the result, whose extra columns are zero.
    """
    tensors = _checks.tensors(input=input, input_global_scale=input_global_scale)
    if "trtllm" in _arguments.text("backend", backend) and math.prod(input.shape[:-1]) <= 32:
        raise Error(f"backend {backend!r} needs 8x4 scales for 32 rows or fewer; nybble writes only 128x4")
    padded = None if padded_n is None else _arguments.integer("padded_n", padded_n)
    return _quantize("nvfp4", *tensors, swizzled=is_sf_swizzled_layout, padded=padded)


def silu_and_mul_scaled_fp4_quant(
    input: Tensor, input_global_scale: Tensor, is_sf_swizzled_layout: bool = True
) -> tuple[Tensor, Tensor]:
    """The bytes of `scaled_fp4_quant(silu_and_mul(input), ...)`, in one pass."""
    tensors = _checks.tensors(input=input, input_global_scale=input_global_scale)
    return _quantize("nvfp4", *tensors, swizzled=is_sf_swizzled_layout, gated=True)


def scaled_fp4_experts_quant(
    input_tensor: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    topk: int,
) -> tuple[Tensor, Tensor]:
    """Quantises rows [M, K] that are sorted by expert to NVFP4, each expert with its own global scale.

    Args:
        input_global_scale: float32 [experts].
        expert_offsets: int32 [experts + 1], the running sum of the experts' row counts. Rows past its last
            entry become zeros.
        blockscale_offsets: the same with each count rounded up to 128: where its rows of scales start.
        topk: not used. vLLM sizes the scales by it; here they have enough rows for any offsets.
    """
    return _quantize_experts(
        input_tensor, input_global_scale, expert_offsets, blockscale_offsets, topk, False
    )


def silu_and_mul_scaled_fp4_experts_quant(
    input_tensor: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    topk: int,
) -> tuple[Tensor, Tensor]:
    """The bytes of `scaled_fp4_experts_quant(silu_and_mul(input_tensor), ...)`, in one pass."""
    return _quantize_experts(input_tensor, input_global_scale, expert_offsets, blockscale_offsets, topk, True)


def mxfp4_quant(input: Tensor, is_sf_swizzled_layout: bool = True) -> tuple[Tensor, Tensor]:
    """uint8 codes, and for each 32 columns the least float8_e8m0fnu scale under which nothing clips."""
    return _quantize("mxfp4", _checks.tensor("input", input), swizzled=is_sf_swizzled_layout)


def mxfp8_quant(input: Tensor, is_sf_swizzled_layout: bool = True) -> tuple[Tensor, Tensor]:
    """As `mxfp4_quant`, with float8_e4m3fn codes."""
    return _quantize("mxfp8", _checks.tensor("input", input), swizzled=is_sf_swizzled_layout)


def scaled_fp4_dequant(
    codes: Tensor,
    scales: Tensor,
    input_global_scale: Tensor,
    is_sf_swizzled_layout: bool = True,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The values [M, K] that `scaled_fp4_quant`'s results stand for, given the same global scale."""
    tensors = _checks.tensors(codes=codes, scales=scales, input_global_scale=input_global_scale)
    return _dequantize("nvfp4", *tensors, swizzled=is_sf_swizzled_layout, dtype=dtype)


def scaled_fp4_experts_dequant(
    codes: Tensor,
    scales: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The inverse of `scaled_fp4_experts_quant`."""
    tensors = _checks.tensors(codes=codes, scales=scales, input_global_scale=input_global_scale)
    offsets = _checks.tensors(expert_offsets=expert_offsets, blockscale_offsets=blockscale_offsets)
    return _dequantize("nvfp4", *tensors, *offsets, swizzled=True, dtype=dtype)


def mxfp4_dequant(
    codes: Tensor, scales: Tensor, is_sf_swizzled_layout: bool = True, *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The inverse of `mxfp4_quant`."""
    tensors = _checks.tensors(codes=codes, scales=scales)
    return _dequantize("mxfp4", *tensors, swizzled=is_sf_swizzled_layout, dtype=dtype)


def mxfp8_dequant(
    codes: Tensor, scales: Tensor, is_sf_swizzled_layout: bool = True, *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The inverse of `mxfp8_quant`."""
    tensors = _checks.tensors(codes=codes, scales=scales)
    return _dequantize("mxfp8", *tensors, swizzled=is_sf_swizzled_layout, dtype=dtype)


def _quantize(
    format: str,
    values: Tensor,
    *scaling: Tensor,
    swizzled: bool,
    gated: bool = False,
    padded: int | None = None,
) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = operators.quantize(
        values.detach(),
        _detached(scaling),
        format,
        _arguments.flag("is_sf_swizzled_layout", swizzled),
        gated,
        padded,
    )
    return outputs


def _quantize_experts(
    values: Tensor, global_scales: Tensor, offsets: Tensor, scale_offsets: Tensor, topk: int, gated: bool
) -> tuple[Tensor, Tensor]:
    _arguments.integer("topk", topk)
    tensors = _checks.tensors(
        input_tensor=values,
        input_global_scale=global_scales,
        expert_offsets=offsets,
        blockscale_offsets=scale_offsets,
    )
    return _quantize("nvfp4", *tensors, swizzled=True, gated=gated)


def _dequantize(
    format: str, codes: Tensor, scales: Tensor, *scaling: Tensor, swizzled: bool, dtype: torch.dtype
) -> Tensor:
    if dtype not in _checks.FLOATS:
        raise Error(f"dtype must be {' or '.join(map(str, _checks.FLOATS))}, not {dtype}")
    output: Tensor = operators.dequantize(
        codes, scales, _detached(scaling), format, _arguments.flag("is_sf_swizzled_layout", swizzled), dtype
    )
    return output


def _detached(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """Codes have no gradient, so autograd need not trace what they were made from."""
    return [tensor.detach() for tensor in tensors]
