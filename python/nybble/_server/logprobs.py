"""Log-probabilities in OpenAI's two forms."""

from collections.abc import Sequence
from typing import Any

from nybble import _core
from nybble._server.choice import Logprobs
from nybble._server.errors import ApiError
from nybble._text.codec import TextCodec
from nybble._text.detokenizer import TextStream

_LOWEST = -9999.0  # JSON has no infinity.


def check_count(field: str, count: int | None) -> None:
    if count is not None and not 0 <= count <= _core.MOST_TOP_LOGPROBS:
        raise ApiError(f"{field} must be from 0 to {_core.MOST_TOP_LOGPROBS}", field)


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


def token_name(codec: TextCodec, token: int) -> str:
    """Names are keys, so tokens that are not text must still differ."""
    data = _token_bytes(codec, token)
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(codec: TextCodec, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(_token_bytes(codec, token))
        return {"token": token_name(codec, token), "logprob": finite(logprob), "bytes": data}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*candidate) for candidate in top]}
        for token, (logprob, top) in zip(tokens, logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Follows a text from `offset`, to say where each of its tokens starts."""

    def __init__(self, codec: TextCodec, text: TextStream, offset: int = 0) -> None:
        self._codec = codec
        self._text = text
        self._offset = offset

    def columns(self, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> dict[str, list[Any]]:
        rows = list(zip(tokens, logprobs, strict=True))
        return {
            "tokens": [token_name(self._codec, token) for token in tokens],
            "token_logprobs": [None if entry is None else finite(entry[0]) for entry in logprobs],
            "top_logprobs": [None if entry is None else self._top(token, entry) for token, entry in rows],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _top(self, token: int, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate, logprob in [*entry[1], (token, entry[0])]:
            top.setdefault(token_name(self._codec, candidate), finite(logprob))
        return top

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._text.push(token))
        return start


def _token_bytes(codec: TextCodec, token: int) -> bytes:
    return codec.tokenizer.token_bytes(token) if codec.has_tokenizer else b""
