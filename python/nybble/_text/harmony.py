"""gpt-oss's reply format.

After the prompt's `<|start|>assistant`, the model writes messages, each a header and a body:

    <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>

Headers are dropped and the analysis goes between <think> tags, which is how Qwen3 shows its reasoning.
"""

from collections.abc import Mapping
from typing import Any

from nybble._text.detokenizer import Detokenizer
from nybble._text.tokenizer import Tokenizer

_OPEN_REASONING = "<think>\n"
_CLOSE_REASONING = "\n</think>"


def uses_harmony(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.token_id(token) is not None for token in ("<|channel|>", "<|message|>", "<|end|>"))


def separate_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undoes the tags in an earlier reply, so that the template does not take reasoning for the answer."""
    content = message.get("content")
    if (
        message["role"] != "assistant"
        or not isinstance(content, str)
        or not content.startswith(_OPEN_REASONING)
    ):
        return message
    reasoning, _, answer = content.removeprefix(_OPEN_REASONING).partition(_CLOSE_REASONING)
    return {**message, "thinking": reasoning, "content": answer.lstrip("\n")}


class HarmonyStream:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._begin_body = tokenizer.token_id("<|message|>")
        self._end_body = tokenizer.token_id("<|end|>")
        self._header: list[int] = []
        self._body: Detokenizer | None = None  # None while a header is being read.
        self._is_reasoning = False
        self._separator = ""

    def push(self, token_id: int) -> str:
        if self._body is None:
            if token_id == self._begin_body:
                return self._open_message()
            self._header.append(token_id)
            return ""
        if token_id != self._end_body:
            return self._body.push(token_id)
        text = self._body.finish() + (_CLOSE_REASONING if self._is_reasoning else "")
        self._body, self._separator = None, "\n\n"
        return text

    def finish(self) -> str:
        if self._body is not None:
            return self._body.finish()
        # A reply that never opened a message is shown as it is, rather than lost.
        return "" if self._separator else self._tokenizer.decode(self._header)

    def _open_message(self) -> str:
        self._is_reasoning = "analysis" in self._tokenizer.decode(self._header)
        self._header, self._body = [], Detokenizer(self._tokenizer)
        return self._separator + (_OPEN_REASONING if self._is_reasoning else "")
