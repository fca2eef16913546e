"""The MoE layers to time: their shapes, weights and float32 reference."""

import functools
import math
from dataclasses import dataclass

import torch

from benchmarks.weights import BLOCK_SIZES, fp4_bytes, random_matrices

# Expert e is a copy, in memory of its own, of matrix e % 7. That makes conversion and the reference cheap,
# and since 7 divides no tile size, a kernel that takes the wrong expert still fails the check.
DISTINCT_EXPERTS = 7


@dataclass(frozen=True)
class Activation:
    """gate · sigmoid(slope · gate) · (up + offset), with gate capped above and up on both sides."""

    limit: float = math.inf
    slope: float = 1.0
    offset: float = 0.0

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.slope * gate) * (up + self.offset)


SILU = Activation()
GPT_OSS = Activation(limit=7.0, slope=1.702, offset=1.0)


@dataclass(frozen=True)
class Shape:
    name: str
    format: str
    hidden: int
    width: int
    experts: int
    top_k: int
    bias: bool = False
    activation: Activation = SILU

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.width

    @property
    def expert_bytes(self) -> int:
        return fp4_bytes(self.format, self.expert_weights)

    def operations(self, tokens: int) -> int:
        return 2 * tokens * self.top_k * self.expert_weights


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen3-30b-a3b", "nvfp4", 2048, 768, 128, 8),
        Shape("gpt-oss-20b", "mxfp4", 2880, 2880, 32, 4, bias=True, activation=GPT_OSS),
        Shape("gpt-oss-120b", "mxfp4", 2880, 2880, 128, 4, bias=True, activation=GPT_OSS),
        # With a softmax router and without the shared expert.
        Shape("deepseek-v4-flash", "mxfp4", 4096, 2048, 256, 6, activation=Activation(limit=10.0)),
    )
}


def parse_shape(text: str) -> Shape:
    """A model's name, or FORMAT:HIDDEN:WIDTH:EXPERTS:TOP_K."""
    if text in SHAPES:
        return SHAPES[text]
    format, *sizes = text.split(":")
    hidden, width, experts, top_k = map(int, sizes)
    if format not in BLOCK_SIZES or hidden % BLOCK_SIZES[format] or width % BLOCK_SIZES[format]:
        raise ValueError("the format must be nvfp4 or mxfp4, and its blocks must divide hidden and width")
    if min(hidden, width, top_k) < 1 or top_k > experts:
        raise ValueError("sizes must be positive, and top_k at most experts")
    return Shape(text, format, hidden, width, experts, top_k)


class Problem:
    """One layer's weights. They are the same in every process."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        generator = torch.Generator(device).manual_seed(0)
        format, hidden, width, bias = shape.format, shape.hidden, shape.width, shape.bias
        # The gate's rows come first.
        self.gate_up = random_matrices(format, DISTINCT_EXPERTS, 2 * width, hidden, bias, generator)
        self.down = random_matrices(format, DISTINCT_EXPERTS, hidden, width, bias, generator)

    def spread(self, distinct: torch.Tensor, spare: int = 0) -> torch.Tensor:
        """[DISTINCT_EXPERTS, ...] → a new [experts, ...], followed in memory by `spare` more."""
        copies = math.ceil((self.shape.experts + spare) / DISTINCT_EXPERTS)
        return torch.cat([distinct.contiguous()] * copies)[: self.shape.experts]

    def reference(self, x: torch.Tensor, logits: torch.Tensor, router: str) -> torch.Tensor:
        """The layer in float32, with the chosen scores renormalised."""
        ranked = logits.sort(descending=True, stable=True)  # ties go to the lower index
        chosen, ids = (part[:, : self.shape.top_k] for part in ranked)
        scores = chosen.softmax(-1) if router == "softmax" else chosen.sigmoid()
        shares = torch.zeros(len(x), DISTINCT_EXPERTS, device=x.device)
        shares.scatter_add_(1, ids % DISTINCT_EXPERTS, scores / scores.sum(-1, keepdim=True))

        gate_up, down = self._values
        projected = _add_bias(x.float() @ gate_up.mT, self.gate_up.bias)
        outputs = _add_bias(self.shape.activation(*projected.chunk(2, dim=-1)) @ down.mT, self.down.bias)
        return (outputs * shares.T[..., None]).sum(0)

    @functools.cached_property
    def _values(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.gate_up.values(), self.down.values()


def _add_bias(values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return values if bias is None else values + bias[:, None]
