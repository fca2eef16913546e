"""What the benchmark needs of a contender."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

_Result = TypeVar("_Result")


class Steps:
    """Runs the steps around a layer's two products."""

    def __call__(self, name: str, step: Callable[[], _Result]) -> _Result:
        return step()


class RememberedSteps(Steps):
    """Runs each step only once, so that later calls on the same input launch the products alone."""

    def __init__(self) -> None:
        self._results: dict[str, Any] = {}

    def __call__(self, name: str, step: Callable[[], _Result]) -> _Result:
        if name not in self._results:
            self._results[name] = step()
        result: _Result = self._results[name]
        return result


EVERY_STEP = Steps()


class Layer(Protocol):
    """One copy of a problem's weights, in a library's own layout."""

    def variants(self, tokens: int) -> Sequence[str]:
        """The settings worth trying. The report takes the fastest that gives the right output."""

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, variant: str, steps: Steps = EVERY_STEP
    ) -> torch.Tensor:
        """x [tokens, hidden] and float32 logits [tokens, experts] → [tokens, hidden]."""
