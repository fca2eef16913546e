"""Refuses backward passes when they run.

torch.compile traces one whenever an input requires gradients, as a model's parameters do by default. Without
a formula to trace it would fail to compile, and with outputs detached, training would be silently wrong.
"""

from collections.abc import Sequence
from typing import Any

import torch

from nybble._core import Error


@torch.library.custom_op("nybble::_gradient", mutates_args=())
def _gradient(upstream: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    raise Error("nybble's kernels are for inference, and have no backward pass")


@_gradient.register_fake
def _fake_gradient(upstream: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return upstream.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
    ctx.inputs = [(each.shape, each.dtype) if isinstance(each, torch.Tensor) else None for each in inputs]


def _backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needed = zip(ctx.needs_input_grad, ctx.inputs, strict=True)
    return tuple(_gradient(upstream[0], *like) if needs else None for needs, like in needed)


def refuse_for(*operators: Any) -> None:
    for operator in operators:
        operator.register_autograd(_backward, setup_context=_remember_inputs)
