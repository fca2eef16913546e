"""Token ids to text, one token at a time."""

from collections.abc import Sequence
from typing import Protocol

from nybble._text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4


class TextStream(Protocol):
    def push(self, token_id: int) -> str:
        """The text that this token completes."""

    def finish(self) -> str:
        """Whatever was held back."""


class Detokenizer:
    """Holds a character back until all of its bytes have come.

    A token's text can depend on the one before it (SentencePiece drops a leading space), so new tokens are
    decoded behind the last ones that gave text, or at first behind the end of the prompt.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = self._last_whole_text(prompt)
        self._pending: list[int] = []

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def finish(self) -> str:
        """Leaves out a last character that the token limit cut in two."""
        return self._pending_text().rstrip(_REPLACEMENT)

    def _pending_text(self) -> str:
        known = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._pending)[len(known) :]

    def _last_whole_text(self, prompt: Sequence[int]) -> list[int]:
        for count in range(1, _MAX_CHARACTER_BYTES + 1):
            text = self._tokenizer.decode(prompt[-count:])
            if text and _REPLACEMENT not in text:
                return list(prompt[-count:])
        return []
