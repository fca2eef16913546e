"""Humming (`humming-kernels`), with the padding that vLLM gives it and its own choice of tiles.

The products, the activation, the quantisation and the grouped variant's scatter are Humming's kernels. It has
none for top-k, sorting or combining, so those are our glue.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import functools
import json
import math
from typing import Any

import torch
from humming import ops
from humming.forward import humming_forward, may_process_input
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config

from benchmarks.contenders import glue
from benchmarks.contenders.interface import EVERY_STEP, Steps
from benchmarks.problem import Activation, Problem
from benchmarks.weights import BLOCK_SIZES, Matrices

# "indexed" gathers rows inside the product and is vLLM's default. "grouped" takes them already sorted.
_PRODUCT_TYPES = {"indexed": "indexed", "grouped": "grouped_contiguous"}
# Below this, the grouped variant's extra pass over the input has no arithmetic to pay for it.
_LEAST_GROUPED_TOKENS = 512
# FP8 activations have a scale for each row or, with other kernels and another weight layout, for each group.
_FP8_GROUP = 128

_Input = tuple[torch.Tensor, torch.Tensor | None]  # rows, and their scales if they are FP8


@functools.cache
def _tuning(config: Any, variant: str, pairs: int) -> tuple[str, int]:
    """Humming's choice, and the rows in its tile. Passing its whole table would compile every entry."""
    tuning = get_heuristics_config(config, shape_m=pairs, gemm_type=_PRODUCT_TYPES[variant])
    return json.dumps(tuning), tuning["block_shape"][0]


class _Projection:
    def __init__(self, problem: Problem, matrices: Matrices, fp8: bool, group: int) -> None:
        nvfp4 = matrices.format == "nvfp4"
        scale_dtype = torch.float8_e4m3fn if nvfp4 else torch.float8_e8m0fnu
        tensors = {
            "weight": problem.spread(matrices.codes).view(torch.int32),
            "weight_scale": problem.spread(matrices.scales).view(scale_dtype),
        }
        if matrices.global_scales is not None:
            tensors["weight_scale_2"] = problem.spread(matrices.global_scales)
        if matrices.bias is not None:
            tensors["bias"] = problem.spread(matrices.bias)
        self._config, self._tensors = prepare_and_transform_humming_tensors(
            tensors,
            shape_n=matrices.codes.shape[1],
            shape_k=2 * matrices.codes.shape[2],
            weight_schema=HummingWeightSchema(
                b_dtype="float4e2m1",
                bs_dtype="float8e4m3" if nvfp4 else "float8e8m0",
                weight_scale_group_size=BLOCK_SIZES[matrices.format],
                weight_scale_2_type="tensor" if nvfp4 else None,
            ),
            input_schema=HummingInputSchema(
                a_dtype="float8e4m3" if fp8 else "bfloat16", input_scale_group_size=group
            ),
            num_experts=problem.shape.experts,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=matrices.bias is not None,
            torch_dtype=torch.bfloat16,
        )
        self._locks = torch.zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32, device=problem.device)

    def block(self, variant: str, pairs: int) -> int:
        return _tuning(self._config, variant, pairs)[1] if variant == "indexed" else 1

    def prepare(self, rows: torch.Tensor, **options: Any) -> _Input:
        """Launches nothing if there is nothing to do."""
        prepared, group_scales, token_scales = may_process_input(self._config, rows, **options)
        return prepared, token_scales if group_scales is None else group_scales

    def multiply(self, source: _Input, order: glue.Order, variant: str, top_k: int) -> torch.Tensor:
        pairs = order.positions.numel()
        layout: dict[str, object] = {"expert_layout": order.offsets}
        if variant == "indexed":
            layout = {
                "sorted_ids": order.pairs,
                "expert_ids": order.block_experts,
                "num_tokens_padded": order.total,
                "top_k": top_k,
            }
        output: torch.Tensor = humming_forward(
            self._config,
            inputs=source[0],
            input_scale=source[1],
            locks=self._locks,
            valid_shape_m=pairs,
            compute_config=json.dumps({"gemm_type": _PRODUCT_TYPES[variant]}),
            tuning_config=_tuning(self._config, variant, pairs)[0],
            **self._tensors,
            **layout,
        )
        return output


def _expression(activation: Activation) -> str:
    """In CUDA, of gate `a` and up `b`. Humming compiles it without fast math, so it names the fast forms."""
    gate, up = "a", "b"
    if math.isfinite(activation.limit):
        gate = f"fminf(a, {activation.limit}f)"
        up = f"fmaxf(fminf(b, {activation.limit}f), -{activation.limit}f)"
    return f"__fdividef({gate}, 1.f + __expf(-{activation.slope}f * {gate})) * ({up} + {activation.offset}f)"


class _Layer:
    def __init__(self, problem: Problem, fp8: bool, group: int) -> None:
        self._shape = problem.shape
        self._gate_up = _Projection(problem, problem.gate_up, fp8, group)
        self._down = _Projection(problem, problem.down, fp8, group)

    def __call__(self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps) -> torch.Tensor:
        shape = self._shape
        blocks = [part.block(variant, len(x) * shape.top_k) for part in (self._gate_up, self._down)]
        choices = steps("choose", lambda: glue.choose(logits, shape.top_k))
        orders = steps("sort", lambda: {block: glue.sort(choices, block) for block in set(blocks)})
        positions = orders[1].positions if variant == "grouped" else None

        scatter = {} if positions is None else {"layout": "scatter", "scatter_idx": positions}
        rows = steps("prepare", lambda: self._gate_up.prepare(x, **scatter))
        gate_up = self._gate_up.multiply(rows, orders[blocks[0]], variant, shape.top_k)
        activation = {"activation_type": "binary_split", "activation_impl": _expression(shape.activation)}
        activated = steps("activate", lambda: self._down.prepare(gate_up, **activation))
        down = self._down.multiply(activated, orders[blocks[1]], variant, 1)
        return steps("combine", lambda: glue.combine(down, choices, shape.hidden, positions))


class Adapter:
    def __init__(self, problem: Problem, fp8: bool = False) -> None:
        self._layers = {"": _Layer(problem, fp8, 0)}  # by the ending of the variant's name
        if fp8 and problem.shape.hidden % _FP8_GROUP == problem.shape.width % _FP8_GROUP == 0:
            self._layers[f"-{_FP8_GROUP}"] = _Layer(problem, fp8, _FP8_GROUP)

    def variants(self, tokens: int) -> list[str]:
        kinds = ["indexed", "grouped"] if tokens >= _LEAST_GROUPED_TOKENS else ["indexed"]
        return [kind + ending for ending in self._layers for kind in kinds]

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps = EVERY_STEP
    ) -> torch.Tensor:
        kind, dash, group = variant.partition("-")
        return self._layers[dash + group](x, logits, kind, steps)
