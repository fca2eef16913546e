"""triton_kernels, by the interface of its 3.5 releases, which is the one that vLLM bundles.

Routing, the products and combining are its own, and the activation is fused into the first product. Two
things are ours: the activation's formula where it is not gpt-oss's, and top-k and sorting where top_k is not
a power of two, which its router cannot compile. Its time for the products alone leaves out only the routing.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

from typing import Any

import torch
from triton_kernels import matmul_ogs, routing, swiglu, tensor
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.tensor_details import layout

from benchmarks.contenders import glue, glue_kernels
from benchmarks.contenders.interface import EVERY_STEP, Steps
from benchmarks.problem import GPT_OSS, Problem
from benchmarks.weights import Matrices

_TUNED_WARPS = {"tuned-narrow": 4, "tuned-wide": 8}


def _convert(problem: Problem, distinct: torch.Tensor, dtype: Any, choice: tuple[Any, dict[str, int]]) -> Any:
    kind, options = choice
    converted = tensor.convert_layout(tensor.wrap_torch_tensor(distinct.mT, dtype=dtype), kind, **options)
    # Its last tile of columns reads past the last expert's scales, and stray bytes there could mean NaN.
    data = problem.spread(converted.storage.data.mT, spare=1).mT
    storage = tensor.Storage(data, converted.storage.layout)
    return tensor.Tensor(storage, dtype=converted.dtype, shape=[len(data), *converted.shape[1:]])


class _Projection:
    def __init__(self, problem: Problem, matrices: Matrices) -> None:
        codes, scales = matrices.codes.contiguous(), matrices.scales.contiguous()
        self._weight = _convert(problem, codes, tensor.FP4, layout.make_default_matmul_mxfp4_w_layout(1))
        self._bias = None if matrices.bias is None else problem.spread(matrices.bias.float())
        # The scales' layout fixes the kernel's warps and the width of its tile.
        self._scales = {
            warps: _convert(problem, scales, None, layout.make_default_matmul_mxfp4_w_scale_layout(1, warps))
            for warps in (4, 8)
        }

    def multiply(self, rows: torch.Tensor, plan: Any, warps: int, **options: Any) -> torch.Tensor:
        precision = matmul_ogs.PrecisionConfig(weight_scale=self._scales[warps])
        output: torch.Tensor = matmul_ogs.matmul_ogs(
            rows, self._weight, self._bias, plan, precision_config=precision, **options
        )
        return output


class Adapter:
    def __init__(self, problem: Problem) -> None:
        self._shape = shape = problem.shape
        interleaved = torch.arange(2 * shape.width, device=problem.device).view(2, -1).T.flatten()
        self._gate_up = _Projection(problem, problem.gate_up.select_rows(interleaved))
        self._down = _Projection(problem, problem.down)
        if shape.activation == GPT_OSS:
            function = matmul_ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
        else:
            function = matmul_ogs.FnSpecs("gated", glue_kernels.activate_interleaved, ("slope", "limit"))
        arguments = shape.activation.slope, shape.activation.limit
        self._activation = matmul_ogs.FusedActivation(function, arguments, 2)

    def variants(self, tokens: int) -> list[str]:
        return ["stock", *_TUNED_WARPS]

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps = EVERY_STEP
    ) -> torch.Tensor:
        warps = self._configure(len(x), variant)
        plan, gather, scatter = steps("route", lambda: self._route(logits))
        activated = self._gate_up.multiply(
            x, plan, warps, gather_indx=gather, fused_activation=self._activation
        )
        return self._down.multiply(activated, plan, warps, scatter_indx=scatter, gammas=plan.gate_scal)

    def _configure(self, tokens: int, variant: str) -> int:
        """Sets the library's tile constraints, and returns the warps to use."""
        opt_flags.reset_opt_flags_constraints()
        if variant == "stock":
            return 8
        # Its own tile holds the mean rows of an expert, so half of the experts spill into a second one.
        mean = tokens * self._shape.top_k / self._shape.experts
        rows = next((rows for rows in (16, 32, 64) if rows >= 1.5 * mean), 128)
        opt_flags.update_opt_flags_constraints({"block_m": rows, "split_k": 1})
        return _TUNED_WARPS[variant]

    def _route(self, logits: torch.Tensor) -> tuple[Any, ...]:
        experts, top_k = self._shape.experts, self._shape.top_k
        if top_k.bit_count() == 1:
            return tuple(routing.routing(logits, top_k))
        choices = glue.choose(logits, top_k)
        order = glue.sort(choices)
        positions = order.positions.flatten()
        tiles = routing.compute_expt_data(choices.counts, experts, len(positions))
        return (
            routing.RoutingData(order.weights, choices.counts, experts, top_k, tiles),
            routing.GatherIndx(src_indx=order.pairs, dst_indx=positions),
            routing.ScatterIndx(src_indx=positions, dst_indx=order.pairs),
        )
