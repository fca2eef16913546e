"""Token ids to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from nybble._text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4


class TextStream(Protocol):
    def push(self, token_id: int) -> str:
        """The text that this token completes."""

    def finish(self) -> str:
        """Whatever was held back."""


def open_stream(
    tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip_special_tokens: bool = True
) -> TextStream:
    """The text of the tokens that follow `prompt`."""
    if tokenizer.is_byte_level:
        return _ByteDetokenizer(tokenizer, skip_special_tokens)
    return Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens)


class _ByteDetokenizer:
    """Needs no context and no call into the library, which matters to a server with thousands of streams."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._pending = b""

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._pending + self._token_bytes(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def finish(self) -> str:
        """All that can be pending is a character that the token limit cut in two."""
        return ""


class Detokenizer:
    """Holds a character back until all of its bytes have come.

    A token's text can depend on the one before it (SentencePiece drops a leading space), so new tokens are
    decoded behind the last ones that gave text, or at first behind the end of the prompt.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip_special_tokens: bool = True
    ) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        # The engine refuses a negative id, with a better message than the library's.
        self._context = self._last_whole_text(
            [token for token in prompt[-_MAX_CHARACTER_BYTES:] if token >= 0]
        )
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
        known = self._decode(self._context)
        return self._decode(self._context + self._pending)[len(known) :]

    def _last_whole_text(self, prompt: Sequence[int]) -> list[int]:
        for count in range(1, _MAX_CHARACTER_BYTES + 1):
            text = self._decode(prompt[-count:])
            if text and _REPLACEMENT not in text:
                return list(prompt[-count:])
        return []
