"""The methods for linear layers and output heads, whose interface is the same in both engines."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from nybble._plugins.method import CANNOT_RELOAD, SCALES, PackingMethod, Projection
from nybble.torch import Linear, QuantizedWeight


class LinearMethod(PackingMethod):
    parameter_classes: ModuleType  # The engine's own, which know how to load a rank's share.

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *whole_layer: object,
        weight_loader: Any,
        **others: object,
    ) -> None:
        """The sizes are this rank's. Joined projections, such as q, k and v, have an output size each."""
        layer.logical_widths = output_partition_sizes
        layer.input_size_per_partition = input_size_per_partition
        layer.output_size_per_partition = sum(output_partition_sizes)
        weight = self._empty_weight(layer.output_size_per_partition, input_size_per_partition)
        parameters = {
            name: self.parameter_classes.ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=weight_loader
            )
            for name, data in zip((self.dialect.codes, SCALES), weight, strict=True)
        }
        for name in filter(None, (self.dialect.global_scale, self.dialect.input_scale)):
            parameters[name] = self.parameter_classes.PerTensorScaleParameter(
                data=torch.ones(len(output_partition_sizes), dtype=torch.float32), weight_loader=weight_loader
            )
            parameters[name].needs_scalar_to_array = True  # for layers that use the older loader
        self._register(layer, parameters)

    def _projections(self, layer: Any) -> Iterator[Projection]:
        sizes = layer.logical_widths
        codes, scales = (getattr(layer, name).data.split(sizes) for name in (self.dialect.codes, SCALES))
        global_scales = getattr(layer, self.dialect.global_scale).data if self.dialect.global_scale else None
        for index, rows in enumerate(sizes):
            if rows:
                global_scale = None if global_scales is None else global_scales[index]
                name = f"projection {index + 1} of {len(sizes)}" if len(sizes) > 1 else "the weight"
                yield Projection(name, codes[index], scales[index], global_scale)

    def _build(self, layer: Any, weights: list[QuantizedWeight]) -> Linear:
        return Linear(weights)

    def _free_parameters(self, layer: Any) -> None:
        device = next(layer.parameters()).device
        super()._free_parameters(layer)
        # Models ask a layer's weight for its device, and take uint8 to mean that only `apply` can use it.
        layer.weight = torch.nn.Parameter(
            torch.empty(0, dtype=torch.uint8, device=device), requires_grad=False
        )
        layer.weight.weight_loader = lambda *arguments, **named: self._refuse(CANNOT_RELOAD)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """x [..., inputs] → [..., outputs]. The bias is not packed: the engine may add it elsewhere."""
        output: torch.Tensor = layer.nybble(x.contiguous())
        return output if bias is None else output + bias


class HeadMethod(LinearMethod):
    """A draft model often loads no head, and is then given its target's, or only that head's `weight`."""

    _why_unusable = "its weight was replaced with part of another head's, and packed weights cannot be cut"

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._parameters and (reason := self._why_not_loaded(layer)):
            self._why_unusable = reason
            self._free_parameters(layer)
            return
        super().process_weights_after_loading(layer)
        # The weight stands for the whole head. vLLM takes two heads to be the same if their weights are.
        (layer.weight.data,) = layer.nybble.buffers()
        layer.weight.nybble = layer.nybble

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if layer.weight.is_floating_point():
            return torch.nn.functional.linear(x, layer.weight, bias)
        if not hasattr(layer.weight, "nybble"):
            self._refuse(self._why_unusable)
        output: torch.Tensor = layer.weight.nybble(x.contiguous())
        return output if bias is None else output + bias
