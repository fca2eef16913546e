"""The steps around the two products, for libraries that leave them to a serving engine.

They take no more launches than vLLM's: two or three to route, and one each to activate and to combine.
"""

import math
from dataclasses import dataclass

import torch

from benchmarks.contenders import glue_kernels
from benchmarks.problem import Activation

_COLUMN_TILE = 1024
_PAIR_TILE = 256  # also the largest block


@dataclass(frozen=True)
class Choices:
    ids: torch.Tensor  # [tokens, top_k]
    weights: torch.Tensor  # [tokens, top_k]
    ranks: torch.Tensor  # [tokens, top_k]: a pair's place among those of its expert
    counts: torch.Tensor  # [experts]


@dataclass(frozen=True)
class Order:
    """Pairs sorted by expert. Each expert's are padded to whole blocks with the number of pairs."""

    pairs: torch.Tensor
    weights: torch.Tensor
    positions: torch.Tensor  # [tokens, top_k]: where each pair went
    block_experts: torch.Tensor
    offsets: torch.Tensor  # [experts + 1]
    total: torch.Tensor  # [1]: how much of `pairs` is used


def choose(logits: torch.Tensor, top_k: int) -> Choices:
    tokens, experts = logits.shape
    tile = 8
    alone = tokens <= tile
    ids, ranks = (logits.new_empty((tokens, top_k), dtype=torch.int32) for _ in range(2))
    weights = logits.new_empty((tokens, top_k))
    counts = (logits.new_empty if alone else logits.new_zeros)((experts,), dtype=torch.int32)
    padded = _power_of_two(experts), _power_of_two(top_k)
    glue_kernels.choose[(math.ceil(tokens / tile),)](
        logits, ids, weights, ranks, counts, tokens, experts, top_k, *padded, tile, alone, num_warps=8
    )
    return Choices(ids, weights, ranks, counts)


def sort(choices: Choices, block: int = 1) -> Order:
    if block > _PAIR_TILE:
        raise ValueError(f"a block can have at most {_PAIR_TILE} rows, not {block}")
    ids, pairs, experts = choices.ids, choices.ids.numel(), len(choices.counts)
    blocks = math.ceil((pairs + min(pairs, experts) * (block - 1)) / block)
    order = Order(
        pairs=ids.new_empty(blocks * block),
        weights=choices.weights.new_empty(blocks * block),
        positions=torch.empty_like(ids),
        block_experts=ids.new_empty(blocks),
        offsets=ids.new_empty(experts + 1),
        total=ids.new_empty(1),
    )
    glue_kernels.place[(experts + math.ceil(pairs / _PAIR_TILE),)](
        *vars(choices).values(),
        *vars(order).values(),
        pairs,
        block,
        experts,
        _power_of_two(experts),
        _PAIR_TILE,
    )
    return order


def scatter(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Copies each row to its pairs' positions."""
    target = x.new_empty(positions.numel(), x.shape[1])
    glue_kernels.copy_rows[_grid(*x.shape)](
        x, target, positions, positions.shape[1], x.shape[1], x.shape[1], _COLUMN_TILE
    )
    return target


def pad(x: torch.Tensor, width: int) -> torch.Tensor:
    if width == x.shape[1]:
        return x
    target = x.new_empty(len(x), width)
    glue_kernels.copy_rows[_grid(*target.shape)](x, target, None, 1, x.shape[1], width, _COLUMN_TILE)
    return target


def activate(
    gate_up: torch.Tensor,
    activation: Activation,
    bias: torch.Tensor | None = None,
    row_experts: torch.Tensor | None = None,
) -> torch.Tensor:
    target = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    settings = activation.limit, activation.slope, activation.offset
    glue_kernels.activate[_grid(*target.shape)](
        gate_up, target, bias, row_experts, *settings, target.shape[1], _COLUMN_TILE
    )
    return target


def combine(
    rows: torch.Tensor,
    choices: Choices,
    hidden: int,
    positions: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's weighted sum. The rows are in the pairs' order, unless `positions` says otherwise."""
    tokens, top_k = choices.ids.shape
    target = rows.new_empty(tokens, hidden)
    glue_kernels.combine[_grid(tokens, hidden)](
        rows,
        target,
        choices.weights,
        positions,
        bias,
        choices.ids,
        top_k,
        rows.shape[1],
        hidden,
        _COLUMN_TILE,
    )
    return target


def _grid(rows: int, columns: int) -> tuple[int, int]:
    return rows, math.ceil(columns / _COLUMN_TILE)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
