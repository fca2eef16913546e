"""The layers: their arguments, checked and handed to the core."""

import math
from collections.abc import Sequence

import torch

from nybble import _arguments, _core
from nybble._core import Error
from nybble.torch import _checks, _launch, _operators
from nybble.torch._packed import PackedLayer
from nybble.torch._weights import HostWeights, QuantizedWeight, check_weight

# Each with its default limit.
_ACTIVATIONS = {
    "silu": (_core.GatedActivation.silu, math.inf),
    "gpt-oss": (_core.GatedActivation.gpt_oss, 7.0),
}
_QUANTIZED_ACTIVATIONS = {"fp8": _core.Activations.FP8, "fp4": _core.Activations.NATIVE_FP4}
_ROUTERS = {
    "softmax": _core.RouterScore.SOFTMAX,
    "sigmoid": _core.RouterScore.SIGMOID,
    "sqrt-softplus": _core.RouterScore.SQRT_SOFTPLUS,
}


class Linear(PackedLayer):
    """x · weightᵀ + bias, for a `weight` [N, K] and a `bias` [N].

    It packs a copy of the weight on the weight's device, and stays there. `activations` is as MoE's,
    except that "fp8" needs FP8 weights. A list of weights, such as q, k and v, is joined along N, and each
    keeps its own global scale.
    """

    def __init__(
        self,
        weight: QuantizedWeight | Sequence[QuantizedWeight],
        bias: torch.Tensor | None = None,
        *,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        parts = _joined_weights(weight)
        weight = next(iter(parts.values()))
        self._outputs, inputs = sum(part.shape[0] for part in parts.values()), weight.shape[1]
        host = HostWeights()
        stack = host.join(parts, bias)
        quantized = _quantized_activations(activations)
        packed = _operators.pack(
            lambda planner: _core.Linear(planner, _launch.MAX_TOKENS, stack, quantized), weight.device, inputs
        )
        self.register_buffer("_packed", packed, persistent=False)
        self._summary = f"{weight.format}, inputs={inputs}, outputs={self._outputs}"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """x [..., K] → [..., N], in x's dtype."""
        output: torch.Tensor = _operators.linear(_checks.tensor("x", x), self._packed, self._outputs)
        return output

    def extra_repr(self) -> str:
        return self._summary


class MoE(PackedLayer):
    """A mixture-of-experts layer, from router logits to combined output.

    It packs a copy of the weights on their device, and stays there.

    Args:
        gate, up: [experts, width, hidden], in one format.
        down: [experts, hidden, width].
        top_k: how many experts a token takes. Ties go to the lower index.
        router: how logits become scores: "softmax", "sigmoid" or "sqrt-softplus".
        renormalize: whether the chosen scores are divided by their sum.
        routing_scale: multiplies the routing weights, after any renormalising.
        selection_bias: [router experts], added to sigmoid or sqrt-softplus scores for choosing only.
        activation: "silu" or "gpt-oss".
        limit: caps the gate above and up on both sides. By default none for "silu", and 7 for "gpt-oss".
        gate_bias, up_bias: [experts, width].
        down_bias: [experts, hidden].
        shared_expert: (gate, up, down) of one more expert, of the same shape and formats, that every token
            takes with weight 1.
        expert_map: [router experts]: each one's index in the weights, or -1 if it is held elsewhere.
        activations: lets kernels quantise bf16 input, which is faster for many tokens and less exact.
            "fp8" needs MXFP4 or FP8 weights, and Ada, Hopper or sm_120. "fp4" needs MXFP4 weights, or NVFP4
            weights with an input_scale, and a Blackwell GPU.
    """

    def __init__(
        self,
        gate: QuantizedWeight,
        up: QuantizedWeight,
        down: QuantizedWeight,
        top_k: int,
        *,
        router: str = "softmax",
        renormalize: bool = True,
        routing_scale: float = 1.0,
        selection_bias: torch.Tensor | None = None,
        activation: str = "silu",
        limit: float | None = None,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        shared_expert: tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight] | None = None,
        expert_map: torch.Tensor | Sequence[int] | None = None,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        experts, width, hidden = check_weight("gate", gate, "experts", "width", "hidden").shape
        _check_projection("up", up, gate.device, experts=experts, width=width, hidden=hidden)
        _check_projection("down", down, gate.device, experts=experts, hidden=hidden, width=width)
        shared_gate_up, shared_down = _shared_projections(shared_expert, gate)

        settings = _core.MoeSettings()
        settings.top_k = _arguments.integer("top_k", top_k)
        settings.score = _checks.choice("router", router, _ROUTERS)
        settings.renormalize = bool(renormalize)
        settings.routing_scale = _arguments.number("routing_scale", routing_scale)
        settings.activation = _activation(activation, limit)
        settings.shared_expert = shared_expert is not None
        settings.expert_map = _expert_map(expert_map)
        settings.selection_bias = _selection_bias(selection_bias, router, len(settings.expert_map) or experts)
        settings.activations = _quantized_activations(activations)

        host = HostWeights()
        biases = {"gate_bias": gate_bias, "up_bias": up_bias}
        gate_up_stack = host.stack({"gate": gate, "up": up}, biases, shared_gate_up)
        down_stack = host.stack({"down": down}, {"down_bias": down_bias}, shared_down)
        packed = _operators.pack(
            lambda planner: _core.Moe(planner, _launch.MAX_TOKENS, gate_up_stack, down_stack, settings),
            gate.device,
            hidden,
        )
        self.register_buffer("_packed", packed, persistent=False)
        self._summary = f"{gate.format}, experts={experts}, hidden={hidden}, width={width}, top_k={top_k}"
        if activations is not None:
            self._summary += f", activations={activations}"

    def forward(self, x: torch.Tensor, router_logits: torch.Tensor) -> torch.Tensor:
        """x [tokens, hidden] and router_logits [tokens, router experts] → [tokens, hidden], in x's dtype."""
        output: torch.Tensor = _operators.moe(
            _checks.tensor("x", x), self._packed, _checks.tensor("router_logits", router_logits)
        )
        return output

    def experts(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """The layer with the caller's routing: ids and weights, both [tokens, top_k].

        Weights are used as given. Ids go through the expert map; one out of range, such as -1, adds nothing.
        """
        output: torch.Tensor = _operators.experts(
            _checks.tensor("x", x),
            self._packed,
            _checks.tensor("topk_ids", topk_ids),
            _checks.tensor("topk_weights", topk_weights),
        )
        return output

    def extra_repr(self) -> str:
        return self._summary


def _joined_weights(value: object) -> dict[str, QuantizedWeight]:
    """By the names that errors use. The core checks that their formats and columns agree."""
    named = {"weight": value}
    if isinstance(value, tuple | list) and value:
        named = {f"weight[{index}]": part for index, part in enumerate(value)}
    parts = {name: check_weight(name, part, "outputs", "inputs") for name, part in named.items()}
    for name, part in parts.items():
        _checks.device(name, part.device, next(iter(parts.values())).device)
    return parts


def _check_projection(name: str, value: object, device: torch.device, **sizes: int) -> None:
    weight = check_weight(name, value, *sizes)
    _checks.shape(name, weight.shape, list(sizes.values()))
    _checks.device(name, weight.device, device)


def _shared_projections(
    shared_expert: object, routed_gate: QuantizedWeight
) -> tuple[dict[str, QuantizedWeight], dict[str, QuantizedWeight]]:
    """Gate and up, then down, by the names that errors use."""
    if shared_expert is None:
        return {}, {}
    if not isinstance(shared_expert, tuple | list) or len(shared_expert) != 3:
        raise Error("shared_expert must be three QuantizedWeights: (gate, up, down)")
    _, width, hidden = routed_gate.shape
    gate_up = {"shared_expert's gate": shared_expert[0], "shared_expert's up": shared_expert[1]}
    for name, weight in gate_up.items():
        _check_projection(name, weight, routed_gate.device, width=width, hidden=hidden)
    down_name = "shared_expert's down"
    _check_projection(down_name, shared_expert[2], routed_gate.device, hidden=hidden, width=width)
    return gate_up, {down_name: shared_expert[2]}


def _activation(name: str, limit: float | None) -> _core.GatedActivation:
    make, default_limit = _checks.choice("activation", name, _ACTIVATIONS)
    limit = default_limit if limit is None else _arguments.number("limit", limit)
    if not limit > 0:
        raise Error(f"limit must be positive, not {limit}")
    return make(limit)


def _quantized_activations(name: str | None) -> _core.Activations:
    if name is None:
        return _core.Activations.AS_GIVEN
    return _checks.choice("activations", name, _QUANTIZED_ACTIVATIONS)


def _expert_map(value: object) -> list[int]:
    if value is None:
        return []
    indices = _arguments.as_list("expert_map", value)
    if not indices:
        raise Error("expert_map is empty")
    return [_arguments.integer("an entry of expert_map", index) for index in indices]


def _selection_bias(value: object, router: str, router_experts: int) -> list[float]:
    if value is None:
        return []
    if router == "softmax":
        raise Error("selection_bias needs the 'sigmoid' or 'sqrt-softplus' router")
    return _checks.host_floats("selection_bias", value, (router_experts,)).tolist()
