"""torch's grouped product, on the weights expanded to bf16. Everything but the two products is our glue."""

import torch

from benchmarks.contenders import glue
from benchmarks.contenders.interface import EVERY_STEP, Steps
from benchmarks.problem import Problem


class Adapter:
    def __init__(self, problem: Problem) -> None:
        self._shape = problem.shape
        projections = problem.gate_up, problem.down
        self._gate_up, self._down = (problem.spread(part.values().bfloat16()).mT for part in projections)
        self._gate_up_bias, self._down_bias = (
            None if part.bias is None else problem.spread(part.bias) for part in projections
        )

    def variants(self, tokens: int) -> list[str]:
        return ["stock"]

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps = EVERY_STEP
    ) -> torch.Tensor:
        shape = self._shape
        choices = steps("choose", lambda: glue.choose(logits, shape.top_k))
        order = steps("sort", lambda: glue.sort(choices))
        ends = order.offsets[1:]
        rows = steps("scatter", lambda: glue.scatter(x, order.positions))
        gate_up = torch._grouped_mm(rows, self._gate_up, offs=ends)
        activated = steps(
            "activate",
            lambda: glue.activate(gate_up, shape.activation, self._gate_up_bias, order.block_experts),
        )
        down = torch._grouped_mm(activated, self._down, offs=ends)
        return steps(
            "combine", lambda: glue.combine(down, choices, shape.hidden, order.positions, self._down_bias)
        )
