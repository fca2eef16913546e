"""One sequence of a request: the engine's tokens in, parts of a reply out."""

import marshal
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from nybble import _core
from nybble._text.reply import Part, PlainParser, ReplyParser, merge, parts_of
from nybble._text.scanner import Scanner

Logprobs: TypeAlias = tuple[float, list[tuple[int, float]]]

# As tuples, a position's 20 likeliest tokens take 2 kB, which the garbage collector would keep walking.
_pack = marshal.dumps
_unpack = marshal.loads
_POSITIONS_PER_SLICE = 128
_TOKENS_BETWEEN_SETTLEMENTS = 64
_BYTES_PER_TOKEN = 56  # With its text, and the engine's copy.
_BYTES_PER_OBJECT = 48


class Choice:
    """Gathers output until a writer takes it, so a slow reader costs memory only for its own tokens."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        parameters: _core.SamplingParameters,
        parser: ReplyParser,
        *,
        stop_strings: Sequence[str] = (),
        keeps_stop_string: bool = False,
        single_call: bool = False,
        prompt_only: bool = False,
        starting_bytes: int = 0,
    ) -> None:
        """`prompt_only` drops the token that the engine must produce in order to read a prompt.

        `starting_bytes` is the memory that it takes before it has any output.
        """
        self.index = index
        self.prompt = prompt
        self.parameters = parameters
        self.parser = parser
        self.tokens: list[int] = []
        self.starting_bytes = starting_bytes
        self.stop_characters = sum(map(len, stop_strings))
        self.settles_at = _TOKENS_BETWEEN_SETTLEMENTS  # The count of tokens at which to call `settle`.
        self.cached_tokens = 0
        self.calls = 0
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stopped_by: str | int | None = None  # A stop string or a token id.
        self.started_at = self.first_output_at = self.last_output_at = 0.0
        self._stops = Scanner(stop_strings) if stop_strings else None
        # If no token's text can end the choice, a loop that has fallen behind takes them all at once.
        self._plain = parser if isinstance(parser, PlainParser) and not stop_strings else None
        self._keeps_stop_string = keeps_stop_string
        self._single_call = single_call
        self._prompt_only = prompt_only
        self._wants_logprobs = True
        self._parts: list[Part] = []
        self._settled_parts: list[Part] = []
        self._logprobs: list[bytes] = []
        self._first_output: _core.RequestOutput | None = None
        self._taken_tokens = 0

    def begin(self, output: _core.RequestOutput, now: float) -> None:
        """Takes what only the first output holds."""
        self.started_at = output.started_at
        self.first_output_at = now
        self.cached_tokens = output.cached_tokens
        self._first_output = output
        self._wants_logprobs = bool(output.logprobs)

    def feed(self, output: _core.RequestOutput, reason: Literal["stop", "length"] | None) -> None:
        if self._prompt_only:
            self.finish_reason = "length"
            return
        self.feed_tokens(output.tokens, reason)
        if self._wants_logprobs:
            self._logprobs += map(_pack, output.logprobs[: len(self.tokens) - len(self._logprobs)])

    def feed_tokens(self, tokens: list[int], reason: Literal["stop", "length"] | None) -> None:
        spoken = tokens[:-1] if reason == "stop" else tokens
        if self._plain:
            self.tokens += spoken
            self._parts += self._plain.push_all(spoken)
        else:
            for token in spoken:
                self.tokens.append(token)
                self._add(self.parser.push(token))
                if self.finish_reason:
                    return
        if reason == "stop":
            self.tokens.append(tokens[-1])
            self.stopped_by = tokens[-1]
        if reason:
            self._finish(reason)

    def settle(self) -> int:
        """Joins the parts that wait, and returns the bytes that the output has grown by since last time."""
        start = self.settles_at - _TOKENS_BETWEEN_SETTLEMENTS
        self.settles_at = len(self.tokens) + _TOKENS_BETWEEN_SETTLEMENTS
        self._settled_parts += merge(self._parts)
        self._parts = []
        logprob_bytes = sum(len(packed) + _BYTES_PER_OBJECT for packed in self._logprobs[start:])
        return (len(self.tokens) - start) * _BYTES_PER_TOKEN + logprob_bytes

    def take(self) -> tuple[list[Part], slice]:
        """What is new since the last call: the parts, and where their tokens and logprobs are."""
        parts, self._parts = self._parts, []
        if self._settled_parts:
            parts, self._settled_parts = self._settled_parts + parts, []
        start, self._taken_tokens = self._taken_tokens, len(self.tokens)
        return merge(parts), slice(start, self._taken_tokens)

    def logprobs(self, tokens: slice) -> Iterator[Logprobs]:
        return map(_unpack, self._logprobs[tokens])

    def prompt_logprobs(self, start: int = 0) -> Iterator[Logprobs | None]:
        """For each token of the prompt from `start` on. Nothing predicts the first."""
        assert self._first_output is not None
        if start == 0:
            yield None
        for first in range(max(start - 1, 0), len(self.prompt) - 1, _POSITIONS_PER_SLICE):
            yield from self._first_output.prompt_logprobs_between(first, first + _POSITIONS_PER_SLICE)

    def _add(self, parts: list[Part]) -> None:
        for part in parts:
            if self.finish_reason:
                return
            if part[0] != "answer":
                self._add_other(part)
            elif self._stops:
                self._scan_answer(self._stops, part[1])
            else:
                self._parts.append(part)

    def _add_other(self, part: Part) -> None:
        self._release_answer()
        if part[0] == "call":
            if self.calls and self._single_call:
                self.finish_reason = "stop"
                return
            self.calls += 1
        self._parts.append(part)

    def _scan_answer(self, stops: Scanner, text: str) -> None:
        text, stop, _ = stops.push(text)
        self._parts += parts_of("answer", text + stop if self._keeps_stop_string else text)
        if stop:
            self.finish_reason, self.stopped_by = "stop", stop

    def _release_answer(self) -> None:
        """Text that was held as the possible start of a stop string has turned out not to be one."""
        if self._stops:
            self._parts += parts_of("answer", self._stops.flush())

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._add(self.parser.finish(self.tokens[-1] if reason == "stop" else None))
        self._release_answer()
        self.finish_reason = self.finish_reason or reason


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int
    reasoning: int


def count_usage(choices: Sequence[Choice], n: int = 1) -> Usage:
    """A prompt counts once, however many choices it has."""
    return Usage(
        prompt=sum(len(choice.prompt) for choice in choices[::n]),
        cached=sum(choice.cached_tokens for choice in choices[::n]),
        output=sum(len(choice.tokens) for choice in choices),
        reasoning=sum(choice.parser.reasoning_tokens for choice in choices),
    )
