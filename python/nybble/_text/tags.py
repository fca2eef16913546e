"""Qwen3's reply format, which many other models share.

    <think>
    reasoning
    </think>

    answer
    <tool_call>
    {"name": "f", "arguments": {}}
    </tool_call>

Every section is optional. The line breaks around the tags belong to the format, and are dropped with them.
"""

from collections.abc import Callable, Sequence

from nybble._text.detokenizer import TextStream
from nybble._text.reply import Kind, Part, parts_of
from nybble._text.scanner import Scanner
from nybble._text.tokenizer import Tokenizer
from nybble._text.tool_calls import Functions, parse_call

_OPEN_REASONING, _CLOSE_REASONING = "<think>", "</think>"
_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_TAGS = (_OPEN_REASONING, _CLOSE_REASONING, _OPEN_CALL, _CLOSE_CALL)
# Enough of a prompt's end to hold an opening tag and its line break, at a byte a token.
_PROMPT_TAIL_TOKENS = 12


class TagParser:
    """Each state is a method that takes text. Tool calls are looked for only if there are `functions`."""

    def __init__(
        self, tokenizer: Tokenizer, text: TextStream, prompt: Sequence[int], functions: Functions
    ) -> None:
        self.reasoning_tokens = 0
        self._text = text
        self._functions = functions
        # Some tokenizers make the tags special tokens, which have no text.
        self._tags = {tokenizer.token_id(tag): tag for tag in _TAGS}
        self._state: Callable[[TagParser, str], list[Part]] = TagParser._start
        self._scanner = Scanner(())
        self._drops_line_breaks = False
        self._held = ""  # The start of the reply, or an open tool call.
        tail = tokenizer.decode(prompt[-_PROMPT_TAIL_TOKENS:], skip_special_tokens=False)
        if tail.rstrip().endswith(_OPEN_REASONING):
            self._enter_reasoning("")

    def push(self, token_id: int) -> list[Part]:
        if self._state is TagParser._reasoning:
            self.reasoning_tokens += 1
        return self._state(self, self._tags.get(token_id) or self._text.push(token_id))

    def finish(self) -> list[Part]:
        parts = self._state(self, self._text.finish())
        rest = self._scanner.flush()
        if self._state is TagParser._call:
            return parts + self._close_call(rest, "")
        kind: Kind = "reasoning" if self._state is TagParser._reasoning else "answer"
        return parts + parts_of(kind, self._held + rest)

    def _start(self, text: str) -> list[Part]:
        self._held += text
        opening = self._held.lstrip()
        if opening.startswith(_OPEN_REASONING):
            self._held = ""
            return self._enter_reasoning(opening.removeprefix(_OPEN_REASONING))
        if _OPEN_REASONING.startswith(opening):
            return []
        text, self._held = self._held, ""
        return self._enter_answer(text, after_tag=False)

    def _enter_reasoning(self, text: str) -> list[Part]:
        self._state, self._drops_line_breaks = TagParser._reasoning, True
        self._scanner = Scanner(_after_line_breaks(_CLOSE_REASONING))
        return self._reasoning(text)

    def _reasoning(self, text: str) -> list[Part]:
        text, tag, rest = self._scan(text)
        parts = parts_of("reasoning", text)
        return parts + self._enter_answer(rest, after_tag=True) if tag else parts

    def _enter_answer(self, text: str, *, after_tag: bool) -> list[Part]:
        self._state, self._drops_line_breaks = TagParser._answer, after_tag
        self._scanner = Scanner(_after_line_breaks(_OPEN_CALL) if self._functions else ())
        return self._answer(text)

    def _answer(self, text: str) -> list[Part]:
        text, tag, rest = self._scan(text)
        parts = parts_of("answer", text)
        if not tag:
            return parts
        self._state, self._scanner, self._held = TagParser._call, Scanner([_CLOSE_CALL]), tag
        return parts + self._call(rest)

    def _call(self, text: str) -> list[Part]:
        text, tag, rest = self._scanner.push(text)
        if not tag:
            self._held += text
            return []
        parts = self._close_call(text, tag)
        return parts + self._enter_answer(rest, after_tag=parts[0][0] == "call")

    def _close_call(self, text: str, tag: str) -> list[Part]:
        """A call is given only when it is whole, because one that does not parse stays in the answer."""
        written, self._held = self._held + text, ""
        call = parse_call(written.partition(_OPEN_CALL)[2], self._functions)
        return [("call", call[0]), ("arguments", call[1])] if call else [("answer", written + tag)]

    def _scan(self, text: str) -> tuple[str, str, str]:
        if self._drops_line_breaks:
            text = text.lstrip("\n")
            self._drops_line_breaks = not text
        return self._scanner.push(text)


def _after_line_breaks(tag: str) -> tuple[str, ...]:
    return ("\n\n" + tag, "\n" + tag, tag)
