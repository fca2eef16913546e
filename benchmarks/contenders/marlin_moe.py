"""Marlin, as vLLM 0.22 builds it, with the padding and the rows per block that vLLM would choose.

Only the two products are Marlin's. The rest is our glue, as is the conversion of weights to its layout.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import importlib
import math

import torch
from vllm.scalar_type import scalar_types

from benchmarks.contenders import glue
from benchmarks.contenders.interface import EVERY_STEP, Steps
from benchmarks.problem import Problem
from benchmarks.weights import BLOCK_SIZES, Matrices

importlib.import_module("vllm._moe_C")  # registers the operator


def _pad(matrices: Matrices, parts: int, rows: int, columns: int) -> Matrices:
    """With zeros, to `parts` runs of `rows` rows each."""

    def grow(source: torch.Tensor, width: int) -> torch.Tensor:
        runs = source.reshape(len(source), parts, -1, source.shape[2])
        return torch.nn.functional.pad(runs, (0, width - runs.shape[3], 0, rows - runs.shape[2])).flatten(
            1, 2
        )

    codes = grow(matrices.codes, columns // 2)
    scales = grow(matrices.scales, columns // BLOCK_SIZES[matrices.format])
    bias = None if matrices.bias is None else grow(matrices.bias[..., None], 1)[..., 0]
    return Matrices(matrices.format, codes, scales, matrices.global_scales, bias)


def _arrange_codes(matrices: Matrices) -> torch.Tensor:
    """Tiles of 64 rows by 16 columns, in which each word is one lane's share of two mma fragments."""
    nibbles = matrices.nibbles()
    count, rows, columns = nibbles.shape
    # Rows split as (tile, word, fragment, lane / 4), and columns as (tile, half, lane % 4, parity).
    split = nibbles.view(count, rows // 64, 4, 2, 8, columns // 16, 2, 4, 2)
    ordered = split.permute(0, 5, 1, 4, 7, 2, 8, 3, 6).reshape(count, columns // 16, -1, 2)
    return (ordered[..., 0] | (ordered[..., 1] << 4)).view(torch.int32)


def _arrange_scales(matrices: Matrices) -> torch.Tensor:
    scales = matrices.scales
    if matrices.format == "nvfp4":
        # Marlin's form is the scale times 2^7 in float16, without the sign and the low seven bits.
        bits = (scales.view(torch.float8_e4m3fn).half() * 128).view(torch.int16)
        scales = (bits >> 7).to(torch.uint8)
    count, rows, blocks = scales.shape
    split = scales.view(count, rows // 64, 2, 2, 2, 8, blocks)
    return split.permute(0, 6, 1, 5, 2, 4, 3).reshape(count, blocks, rows)


def _arrange_bias(bias: torch.Tensor) -> torch.Tensor:
    return bias.reshape(len(bias), -1, 4, 4, 2).transpose(2, 3).flatten(1)


class _Projection:
    def __init__(self, problem: Problem, matrices: Matrices) -> None:
        self.outputs, self.inputs = matrices.codes.shape[1], 2 * matrices.codes.shape[2]
        scale_dtype = torch.float8_e4m3fn if matrices.format == "nvfp4" else torch.float8_e8m0fnu
        self._codes = problem.spread(_arrange_codes(matrices))
        self._scales = problem.spread(_arrange_scales(matrices)).view(scale_dtype)
        self._bias = None if matrices.bias is None else problem.spread(_arrange_bias(matrices.bias))
        # Marlin expands a code to its value times 2^-126, and leaves the global scale to undo that.
        self._global_scales = (
            None if matrices.global_scales is None else problem.spread(matrices.global_scales * 2.0**119)
        )
        multiprocessors = torch.cuda.get_device_properties(problem.device).multi_processor_count
        self._locks = torch.zeros(4 * multiprocessors, dtype=torch.int32, device=problem.device)

    def multiply(
        self, rows: torch.Tensor, choices: glue.Choices, order: glue.Order, block: int, top_k: int
    ) -> torch.Tensor:
        output: torch.Tensor = torch.ops._moe_C.moe_wna16_marlin_gemm(
            a=rows,
            c_or_none=rows.new_empty(len(rows) * top_k, self.outputs),
            b_q_weight=self._codes,
            b_bias_or_none=self._bias,
            b_scales=self._scales,
            a_scales=None,
            global_scale=self._global_scales,
            b_zeros_or_none=None,
            g_idx_or_none=None,
            perm_or_none=None,
            workspace=self._locks,
            sorted_token_ids=order.pairs,
            expert_ids=order.block_experts,
            num_tokens_past_padded=order.total,
            topk_weights=choices.weights,
            moe_block_size=block,
            top_k=top_k,
            mul_topk_weights=False,
            b_type_id=scalar_types.float4_e2m1f.id,
            size_m=len(rows),
            size_n=self.outputs,
            size_k=self.inputs,
            is_full_k=True,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
            thread_k=-1,
            thread_n=-1,
            blocks_per_sm=-1,
        )
        return output


class Adapter:
    def __init__(self, problem: Problem) -> None:
        self._shape = shape = problem.shape
        hidden, width = 256 * math.ceil(shape.hidden / 256), 128 * math.ceil(shape.width / 128)
        self._gate_up = _Projection(problem, _pad(problem.gate_up, 2, width, hidden))
        self._down = _Projection(problem, _pad(problem.down, 1, hidden, width))

    def variants(self, tokens: int) -> list[str]:
        return ["stock"]

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps = EVERY_STEP
    ) -> torch.Tensor:
        shape = self._shape
        mean = len(x) * shape.top_k / shape.experts
        block = next((rows for rows in (8, 16, 32, 48) if mean < 0.9 * rows), 64)
        choices = steps("choose", lambda: glue.choose(logits, shape.top_k))
        order = steps("sort", lambda: glue.sort(choices, block))
        rows = steps("pad", lambda: glue.pad(x, self._gate_up.inputs))
        gate_up = self._gate_up.multiply(rows, choices, order, block, shape.top_k)
        activated = steps("activate", lambda: glue.activate(gate_up, shape.activation))
        down = self._down.multiply(activated, choices, order, block, 1)
        return steps("combine", lambda: glue.combine(down, choices, shape.hidden))
