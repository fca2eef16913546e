"""nybble, through `nybble.torch.MoE`. There is no glue."""

import math
from typing import Any

import torch

from benchmarks.contenders.interface import EVERY_STEP, Steps
from benchmarks.problem import GPT_OSS, Problem
from benchmarks.weights import Matrices
from nybble.torch import MoE, QuantizedWeight


class Adapter:
    def __init__(self, problem: Problem, **arguments: Any) -> None:
        def spread(part: torch.Tensor | None) -> torch.Tensor | None:
            return None if part is None else problem.spread(part)

        def weight(matrices: Matrices) -> QuantizedWeight:
            codes, scales = problem.spread(matrices.codes), problem.spread(matrices.scales)
            return QuantizedWeight(matrices.format, codes, scales, spread(matrices.global_scales))

        shape = problem.shape
        gate = problem.gate_up.select_rows(slice(shape.width))
        up = problem.gate_up.select_rows(slice(shape.width, None))
        self._layer = MoE(
            weight(gate),
            weight(up),
            weight(problem.down),
            shape.top_k,
            activation="gpt-oss" if shape.activation == GPT_OSS else "silu",
            limit=shape.activation.limit if math.isfinite(shape.activation.limit) else None,
            gate_bias=spread(gate.bias),
            up_bias=spread(up.bias),
            down_bias=spread(problem.down.bias),
            **arguments,
        )

    def variants(self, tokens: int) -> list[str]:
        return ["stock"]

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps = EVERY_STEP
    ) -> torch.Tensor:
        output: torch.Tensor = self._layer(x, logits)
        return output
