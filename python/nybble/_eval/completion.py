"""Greedy completion of many prompts, on a local model or a server. A failure is never scored as a reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Job:
    prompts: Sequence[str]
    stop_strings: Sequence[str]
    max_tokens: int
    concurrency: int
    progress: Callable[[int, int], None]


@dataclass
class Reply:
    text: str = ""  # Up to the first stop string.
    tokens: int = 0
    is_cut: bool = False  # By the token limit.


class Completer(Protocol):
    def complete(self, job: Job) -> tuple[list[Reply], dict[str, Any]]:
        """The replies in the prompts' order, and a description of what wrote them."""
