"""From tokens to a format's reader, and the prose that every reader has to pass on."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping

from nybble._text.detokenizer import TextStream
from nybble._text.parsing.source import Source, Waiting
from nybble._text.reply import Kind, Part, parts_of

CODE_CHARACTERS = "`~\n"
_RUNS = {"`": re.compile("`+"), "~": re.compile("~+")}
_FENCE = 3


class Reader(ABC):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.parts: list[Part] = []
        self.section: Kind = "answer"
        self.section_start = 0
        self.has_call = False
        # While this is set, text that it matches is only more of the section, and needs no reading.
        self.plain: re.Pattern[str] | None = None
        self.fence = ""  # The backticks or tildes that opened the Markdown code that the prose is in.

    @abstractmethod
    def read(self) -> Waiting[None]:
        """Reads the whole reply into `parts`."""

    @property
    def is_in_code(self) -> bool:
        return bool(self.fence)

    def enter(self, section: Kind) -> None:
        self.section, self.section_start, self.fence = section, self.source.position, ""

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append((kind, self.source.spelled(text)))

    def prose(self, plain: re.Pattern[str]) -> Waiting[str]:
        """Passes on what `plain` matches, and gives the character after it, if the reply goes on.

        To know what is code, leave `CODE_CHARACTERS` out of `plain`.
        """
        while True:
            self.plain = plain
            yield from self.source.peek()
            self.plain = None
            character = yield from self.source.peek()  # `TokenParser` may have moved on meanwhile.
            if text := self.source.run(plain):
                self.emit(self.section, text)
            elif character in _RUNS:
                yield from self._read_fence(character)
            else:
                if character == "\n" and len(self.fence) < _FENCE:
                    self.fence = ""
                return character

    def _read_fence(self, character: str) -> Waiting[None]:
        source = self.source
        starts_line = source.between(source.position - 1, source.position) in ("", "\n")
        run = yield from source.span(_RUNS[character])
        self.emit(self.section, run)
        if character == "~" and not (starts_line and len(run) >= _FENCE):
            return
        if not self.fence:
            self.fence = run
        elif run.startswith(self.fence):
            self.fence = ""


class TokenParser:
    """The `ReplyParser` that runs a reader."""

    def __init__(
        self, reader: Reader, text: TextStream, markers: Mapping[int, str], turn_ends: Container[int]
    ) -> None:
        """`markers` gives the text of the format's tokens, since a special token has none in `text`.

        With one of `turn_ends`, the model says that it has answered.
        """
        self.reasoning_tokens = 0
        self._reader = reader
        self._text = text
        self._markers = markers
        self._turn_ends = turn_ends
        self._reading = reader.read()
        next(self._reading)

    def push(self, token_id: int) -> list[Part]:
        if self._reader.section == "reasoning":
            self.reasoning_tokens += 1
        return self.push_text(self._markers.get(token_id) or self._text.push(token_id))

    def push_text(self, text: str) -> list[Part]:
        reader = self._reader
        reader.source.append(text)
        if reader.plain and reader.plain.fullmatch(text):
            reader.source.position += len(text)
            return [(reader.section, reader.source.spelled(text))]
        return self._resume()

    def finish(self, stop_token: int | None = None) -> list[Part]:
        reader, source = self._reader, self._reader.source
        source.append(self._text.finish())
        source.has_ended = True
        parts = self._resume()
        has_answered = stop_token is not None and stop_token in self._turn_ends
        if has_answered and reader.section == "reasoning" and not reader.has_call:
            # The answer is somewhere in reasoning that was never closed, and nothing says where it starts.
            text = source.between(reader.section_start, source.position).strip()
            parts += parts_of("answer", source.spelled(text))
        return parts

    def _resume(self) -> list[Part]:
        next(self._reading, None)
        parts, self._reader.parts = self._reader.parts, []
        return parts
