"""A reply as parts of different kinds, whatever format the model writes it in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from nybble._text.detokenizer import TextStream

# A "call" holds a function's name and starts a tool call. The "arguments" after it add up to its JSON.
Kind: TypeAlias = Literal["answer", "reasoning", "call", "arguments"]
Part: TypeAlias = tuple[Kind, str]


@dataclass(frozen=True)
class ReplyStart:
    """Where a prompt leaves the model. At the start of its turn, it may still choose to reason."""

    section: Literal["turn", "reasoning", "answer"] = "turn"
    text: str = ""  # What the client has already written of that section.
    is_prefilled: bool = False  # Whether the client has begun the turn, if only with a tag.


class ReplyParser(Protocol):
    """Takes one token at a time, so the result cannot depend on how tokens were grouped on their way."""

    reasoning_tokens: int

    def push(self, token_id: int) -> list[Part]:
        """The parts that this token completes."""

    def finish(self, stop_token: int | None = None) -> list[Part]:
        """Whatever was held back. `stop_token` is the one that ended the reply, which was not pushed."""


class PlainParser:
    reasoning_tokens = 0

    def __init__(self, text: TextStream) -> None:
        self._text = text

    def push(self, token_id: int) -> list[Part]:
        return parts_of("answer", self._text.push(token_id))

    def push_all(self, token_ids: Iterable[int]) -> list[Part]:
        return parts_of("answer", "".join(map(self._text.push, token_ids)))

    def finish(self, stop_token: int | None = None) -> list[Part]:
        return parts_of("answer", self._text.finish())


def parts_of(kind: Kind, text: str) -> list[Part]:
    return [(kind, text)] if text else []


def text_of(parts: Iterable[Part]) -> str:
    return "".join([text for _, text in parts])


def merge(parts: list[Part]) -> list[Part]:
    """Joins neighbours of the same kind, except calls."""
    if len(parts) < 2:
        return parts
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [(kind, "".join(texts)) for kind, texts in runs]
