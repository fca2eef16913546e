"""Replies that are prose with tags in it, as all formats but harmony's are.

    <think>
    reasoning
    </think>

    answer
    OPENER BODY CLOSER

Every section is optional. Line breaks that a format puts around its tags are dropped with them.
A call is known by its body, so that either marker may be missing.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nybble._text.parsing.call import Call, Functions
from nybble._text.parsing.json_reader import DamagedError
from nybble._text.parsing.reader import CODE_CHARACTERS, Reader
from nybble._text.parsing.source import MAX_JUNK, Source, Waiting, all_but
from nybble._text.reply import ReplyStart

OPEN_REASONING, CLOSE_REASONING = "<think>", "</think>"
_MISSPELLED_CLOSE = ("</thinking>", "</think", "/think>", "</ think>", "<\\think>")
_MAX_JUNK_BEFORE_REASONING = 16
_EVERYTHING = re.compile(".+", re.DOTALL)
_LINE_BREAKS = re.compile("\n+")
# Junk that says nothing: spare brackets, or a code fence inside the markers.
_NOISE = re.compile(r"([\s\]},]|```(json|xml)?)*")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    openers: tuple[str, ...]
    # By the text that a body starts with. Each reads one into the call, or raises `DamagedError`.
    bodies: Mapping[str, Callable[[Source, Call], Waiting[None]]]
    closers: tuple[str, ...] = ()
    # Punctuation that may stand before the first body, and after each.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    # An opener that is a control token, and so no part of an answer that follows it.
    silent_opener: str = ""
    has_blocks: bool = False  # Whether an opener covers every call up to its closer.
    # If tokens are only parts of tags: for each, the lone surrogate that stands for it in the texts above.
    signs: Mapping[str, str] = field(default_factory=dict)


class TagReader(Reader):
    def __init__(
        self, syntax: CallSyntax, functions: Functions, start: ReplyStart, *, has_gap: bool, is_padded: bool
    ) -> None:
        """Calls are looked for only if there are `functions`.

        `has_gap` says that the model was trained to leave an empty line after its reasoning. Unless
        `is_padded`, line breaks beside the reasoning's tags are the model's own text.
        """
        super().__init__(Source({ord(sign): token for token, sign in syntax.signs.items()}))
        self._syntax = syntax
        self._has_gap = has_gap
        self._is_padded = is_padded
        self._functions = functions
        self._starts = (*syntax.openers, *syntax.before, *syntax.bodies) if functions else ()
        self._initials = CODE_CHARACTERS + "".join(text[0] for text in self._starts)
        self._before_tags = all_but(self._initials + "<")
        self._answer_start = 0  # Or the end of the last call.
        self._quoted_until = 0  # The place of a </think> that is known to be real.
        self._is_prefilled = bool(start.text)
        if start.section == "reasoning":
            self.enter("reasoning")

    def read(self) -> Waiting[None]:
        if not self._is_prefilled:
            yield from self._read_opening()
        if self.section == "reasoning":
            yield from self._read_reasoning()
        plain = all_but(self._initials) if self._functions else _EVERYTHING
        while (yield from self.prose(plain)):
            yield from self._read_calls_or_character()

    def _read_opening(self) -> Waiting[None]:
        source = self.source
        yield from source.skip_blanks()
        if tag := (yield from source.take(OPEN_REASONING, CLOSE_REASONING)):
            self.enter("reasoning" if tag == OPEN_REASONING else "answer")
        else:
            source.rewind(0)
            if self.section == "answer" and not (yield from self._read_junk_and_opening()):
                return
        yield from self._skip_padding()

    def _skip_padding(self) -> Waiting[None]:
        if self._is_padded:
            yield from self.source.span(_LINE_BREAKS)
        self._answer_start = self.source.position

    def _read_junk_and_opening(self) -> Waiting[bool]:
        """The junk streams as an answer would, so that no first token has to wait."""
        source = self.source
        while (yield from self.prose(self._before_tags)) and source.position <= _MAX_JUNK_BEFORE_REASONING:
            is_quoted = self.is_in_code or source.follows_quote()
            if not is_quoted and (yield from source.take(OPEN_REASONING + "\n")):
                self.enter("reasoning")
                return True
            if (yield from self._sees_call()):
                break
            self.emit("answer", source.advance(1))
        return False

    def _sees_call(self) -> Waiting[bool]:
        if not self._functions:
            return False
        offset = len((yield from self.source.sees(("\n\n", "\n"))))
        return bool((yield from self.source.sees(self._starts, offset)))

    def _read_reasoning(self) -> Waiting[None]:
        source = self.source
        while (yield from self.prose(self._before_tags)):
            start = source.position
            if start < self._quoted_until - len("\n\n"):
                self.emit("reasoning", source.advance(self._quoted_until - len("\n\n") - start))
                continue
            if self._is_padded:
                yield from source.take("\n\n", "\n")
            if (yield from self._takes_close()):
                self.enter("answer")
                return (yield from self._skip_padding())
            source.position = start
            yield from self._read_calls_or_character()

    def _takes_close(self) -> Waiting[bool]:
        """A </think> that may be quoted or misspelled counts only if no surer one follows."""
        source, start = self.source, self.source.position
        starts_line = source.between(start - 1, start) == "\n"
        tag = yield from source.sees((CLOSE_REASONING, *(_MISSPELLED_CLOSE if starts_line else ())))
        if not tag or start < self._quoted_until:
            return False
        is_in_code = self.is_in_code and start != self._quoted_until
        if tag != CLOSE_REASONING or not (yield from self._is_sure_close(is_in_code=is_in_code)):
            if source.follows_quote() and (yield from source.sees("\"'`)\u201d\u2019", len(tag))):
                return False
            while True:
                source.position += 1
                if not (yield from source.seek([CLOSE_REASONING])):
                    break
                if (yield from self._is_sure_close(is_in_code=False)):
                    self._quoted_until = source.position
                    break
            source.rewind(start)
            if start < self._quoted_until:
                return False
        source.position += len(tag)
        return True

    def _is_sure_close(self, *, is_in_code: bool) -> Waiting[bool]:
        is_word = self.source.is_in_sentence()
        if not self._has_gap and not is_in_code and not is_word:
            return True
        calls = [] if is_in_code or is_word else ["\n" + opener for opener in self._syntax.openers]
        has_sequel = yield from self.source.sees(["\n\n", *calls], len(CLOSE_REASONING))
        return bool(has_sequel) and not (self._has_gap and is_word)

    def _read_calls_or_character(self) -> Waiting[None]:
        source, start = self.source, self.source.position
        if not source.may_guess():
            self.emit(
                self.section, source.skip_backlog(CLOSE_REASONING if self.section == "reasoning" else "")
            )
            return
        if (yield from self._sees_call()):
            if (yield from self._read_calls()):
                return
            source.rewind(start)
            if start == 0 and (yield from source.take(self._syntax.silent_opener)):
                return
        self.emit(self.section, source.advance(1))

    def _read_calls(self) -> Waiting[bool]:
        """A run of them. Those that may be drafts or examples count only if the reply ends with them."""
        source = self.source
        start = end = source.position
        is_quoted = self.section == "reasoning" or self.is_in_code or source.follows_quote()
        is_first = (
            start - self._answer_start <= MAX_JUNK and not source.between(self._answer_start, start).strip()
        )
        held: list[Call] = []
        is_in_list, has_sent = False, False
        while found := (yield from self._read_call(is_quoted, is_first or has_sent, is_in_list)):
            call, is_sure, is_in_list = found
            held.append(call)
            end = source.position
            if is_sure:
                self._send(held)
                start, has_sent = end, True
        source.rewind(end)
        if held and (yield from source.skip_blanks()):
            source.rewind(end)
            self.emit(self.section, source.between(start, end))
        elif held or has_sent:
            self._send(held)
            yield from source.span(_LINE_BREAKS)
            blanks_start = source.position
            if (yield from source.skip_blanks()):
                source.rewind(blanks_start)
        else:
            return False
        return True

    def _read_call(
        self, is_quoted: bool, is_expected: bool, is_in_list: bool
    ) -> Waiting[tuple[Call, bool, bool] | None]:
        """The call, whether it surely is one, and whether its opener also covers the next."""
        source, syntax = self.source, self._syntax
        yield from source.skip_blanks()
        starts_line = source.between(source.position - 1, source.position) in ("", "\n")
        has_opener, is_word = False, not is_expected and source.is_in_sentence()
        while (yield from source.take(*syntax.openers)):
            has_opener = True
            is_word = is_word and (yield from source.peek()) != "\n"
            yield from source.skip_blanks()
        junk = ""
        if has_opener:
            junk, _ = yield from source.gap(self._starts)
            source.position += len(junk)
        if (yield from source.take(*syntax.before)):
            yield from source.skip_blanks()
        body = yield from source.sees(tuple(syntax.bodies))
        if not body:
            return None
        is_marked = is_in_list or (has_opener and bool(_NOISE.fullmatch(junk)))
        # A tag that begins a line is markup. A brace may begin any JSON.
        is_sure = not (is_quoted or is_word) and (
            is_marked or is_expected or (starts_line and (has_opener or body != "{"))
        )
        call = Call(self, self._functions, is_marked=is_marked, streams=is_sure)
        call.stray.append(junk)
        try:
            yield from syntax.bodies[body](source, call)
        except DamagedError:
            if not call.is_sent:
                return None
            next_bodies = syntax.bodies if syntax.has_blocks else ()
            yield from call.pass_on_damage((*syntax.closers, *syntax.openers, *next_bodies))
        has_comma = (yield from self._take_after()) == ","
        is_closed = not has_comma and (yield from self._take_closer(call))
        if is_closed and not is_quoted and not is_sure:
            is_sure = not is_word or (yield from source.peek()) == "\n"
        return call, is_sure, is_marked and (has_comma or (syntax.has_blocks and not is_closed))

    def _take_after(self) -> Waiting[str]:
        if not self._syntax.after:
            return ""
        blanks, punctuation = yield from self.source.gap(self._syntax.after)
        if blanks.strip() or not punctuation:
            return ""
        self.source.position += len(blanks + punctuation)
        return punctuation

    def _take_closer(self, call: Call) -> Waiting[bool]:
        source, closers = self.source, self._syntax.closers
        is_closed = False
        while True:
            junk, marker = yield from source.gap((*closers, *self._starts, CLOSE_REASONING))
            if marker not in closers:
                # The token limit may have cut the closer in two.
                is_cut = not marker and len(junk) <= MAX_JUNK and junk.strip()
                if is_cut and not is_closed and any(closer.startswith(junk.lstrip()) for closer in closers):
                    source.position += len(junk)
                return is_closed
            if is_closed and junk.strip():
                return True
            source.position += len(junk + marker)
            call.stray.append(junk)
            is_closed = True

    def _send(self, calls: list[Call]) -> None:
        for call in calls:
            call.send()
            self.emit("answer", " ".join(text.strip() for text in call.stray if not _NOISE.fullmatch(text)))
        calls.clear()
        self._answer_start = self.source.position
