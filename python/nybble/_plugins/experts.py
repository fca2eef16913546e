"""The method for routed experts. The engine keeps the router, any shared expert and the sum over ranks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nybble._plugins.dialects import GPT_OSS
from nybble._plugins.method import SCALES, PackingMethod, Projection
from nybble.torch import MoE, QuantizedWeight

GPT_OSS_ALPHA = 1.702


@dataclass(frozen=True)
class Activation:
    """silu(gate) · up, or with `alpha`, gate · sigmoid(alpha · gate) · (up + beta)."""

    limit: float | None  # caps the gate above, and up on both sides, beforehand
    alpha: float | None = None
    beta: float | None = None
    alternates: bool = False  # whether gate and up take turns in the rows; if not, the gate's come first


class ExpertsMethod(PackingMethod):
    """The engines' parameters start with "w13_" for gate and up, and with "w2_" for down."""

    bias: str  # what follows that in the biases' names

    @abstractmethod
    def _activation(self, layer: Any) -> Activation:
        """Refuses what the layer asks of its experts, if that is more than an `Activation` can say."""

    @abstractmethod
    def _expert_map(self, layer: Any) -> Sequence[int] | None:
        """From the ids that the layer will be called with, to the experts that it holds."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **others: object,
    ) -> None:
        """The sizes are this rank's."""
        self._check(self._activation(layer))
        experts, hidden, width = num_experts, hidden_size, self._padded(intermediate_size_per_partition)
        parameters: dict[str, torch.nn.Parameter] = {}

        def add(name: str, data: torch.Tensor, **attributes: str) -> None:
            parameters[name] = torch.nn.Parameter(data, requires_grad=False)
            vars(parameters[name]).update(attributes, weight_loader=weight_loader)

        for prefix, rows, columns, joined in [("w13_", 2 * width, hidden, [2]), ("w2_", hidden, width, [])]:
            codes, scales = self._empty_weight(experts, rows, columns)
            add(prefix + self.dialect.codes, codes)
            add(prefix + SCALES, scales, quant_method="group")  # tells the loader how to shard a scale
            for name in filter(None, (self.dialect.global_scale, self.dialect.input_scale)):
                add(prefix + name, torch.ones(experts, *joined, dtype=torch.float32), quant_method="tensor")
            if self.dialect is GPT_OSS:
                add(prefix + self.bias, torch.zeros(experts, rows, dtype=params_dtype))
        self._register(layer, parameters)

    def _padded(self, width: int) -> int:
        """gpt-oss's loaders give each rank whole blocks, so the last rank may get fewer."""
        return width + -width % GPT_OSS.block if self.dialect is GPT_OSS else width

    def _check(self, activation: Activation) -> None:
        shape = activation.alpha, activation.beta
        if shape not in [(None, None), (GPT_OSS_ALPHA, 1)]:
            self._refuse(
                f"the activation has alpha {shape[0]} and beta {shape[1]}, "
                f"and nybble has only SiLU, and gpt-oss's with {GPT_OSS_ALPHA} and 1"
            )
        if activation.alternates != (self.dialect is GPT_OSS):
            order = "alternate" if activation.alternates else "do not alternate"
            self._refuse(f"nybble cannot read {self.dialect.name} experts whose gate and up rows {order}")

    def _gate_and_up(self, joined: torch.Tensor) -> Sequence[torch.Tensor]:
        """[experts, 2 · width, ...] → two of [experts, width, ...]"""
        return (joined[:, 0::2], joined[:, 1::2]) if self.dialect is GPT_OSS else joined.chunk(2, dim=1)

    def _gate_up_and_down(self, layer: Any, name: str) -> list[torch.Tensor]:
        return [*self._gate_and_up(getattr(layer, f"w13_{name}").data), getattr(layer, f"w2_{name}").data]

    def _projections(self, layer: Any) -> Iterator[Projection]:
        codes, scales = (self._gate_up_and_down(layer, name) for name in (self.dialect.codes, SCALES))
        global_scales: Sequence[torch.Tensor | None] = [None] * 3
        if name := self.dialect.global_scale:
            global_scales = [scale.view(-1) for scale in self._gate_up_and_down(layer, name)]
        yield from map(Projection, ("gate", "up", "down"), codes, scales, global_scales)

    def _build(self, layer: Any, weights: list[QuantizedWeight]) -> MoE:
        activation = self._activation(layer)
        self._check(activation)  # A model may have changed the layer since it was made.
        biases = self._gate_up_and_down(layer, self.bias) if self.dialect is GPT_OSS else [None] * 3
        gate, up, down = weights
        return MoE(
            gate,
            up,
            down,
            layer.top_k,
            activation="silu" if activation.alpha is None else "gpt-oss",
            limit=torch.inf if activation.limit is None else activation.limit,
            gate_bias=biases[0],
            up_bias=biases[1],
            down_bias=biases[2],
            expert_map=self._expert_map(layer),
        )
