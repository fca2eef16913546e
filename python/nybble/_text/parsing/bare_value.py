"""An argument that is written without quotes or escapes, so that only the tool's schema tells its type."""

from collections.abc import Sequence

from nybble._text.parsing.call import HELD_CHARACTERS, Call
from nybble._text.parsing.json_reader import KINDS, DamagedError, JsonReader
from nybble._text.parsing.json_text import escape
from nybble._text.parsing.schema_types import Types
from nybble._text.parsing.source import Source, Waiting

# A list or an object is held for longer than a string, since it is left out if it turns out not to be one.
_HELD_JSON_CHARACTERS = 1024


class BareValue:
    """Holds a value until its type is clear, which for a long string is well before its end."""

    def __init__(self, call: Call, key: str, types: Types) -> None:
        self._call = call
        self._key = key
        self._types = types
        self._pieces: list[str] = []
        self._size = 0
        self.is_streaming = False

    def write_text(self, text: str) -> None:
        if self.is_streaming:
            self._call.write(escape(text))
        elif self._outgrows(HELD_CHARACTERS, text) and self._is_surely_string():
            self.stream_as_string()

    def write_json(self, text: str) -> None:
        if self.is_streaming:
            self._call.write(text)
        elif self._outgrows(_HELD_JSON_CHARACTERS, text):
            self._stream("".join(self._pieces))

    def stream_as_string(self) -> None:
        if not self.is_streaming:
            self._stream('"' + escape("".join(self._pieces)))

    def close_text(self) -> None:
        if self.is_streaming:
            self._call.write('"')
            return
        text = "".join(self._pieces)
        value = self._types.from_text(text)
        if value is None:
            # The first line or the last may be junk from beside a marker.
            values = {
                self._types.from_text(part) for part in (text.partition("\n")[2], text.rpartition("\n")[0])
            }
            values.discard(None)
            value = values.pop() if len(values) == 1 else None
        self._call.add_argument(self._key, value)

    def _outgrows(self, limit: int, text: str) -> bool:
        self._pieces.append(text)
        self._size += len(text)
        return self._size - len(text) <= limit < self._size

    def _is_surely_string(self) -> bool:
        head = "".join(self._pieces)[:HELD_CHARACTERS].strip()
        may_be_other = len(head) <= len("null") or KINDS.get(head[0]) in self._types.kinds - {"string"}
        is_only_string = self._types.is_unknown or self._types.kinds == {"string"}
        return is_only_string or (self._types.takes_any_string and not may_be_other)

    def _stream(self, head: str) -> None:
        self.is_streaming = True
        self._call.begin_argument(self._key)
        self._call.write(head)


def streams_json(source: Source, call: Call, key: str, types: Types, breaks: Sequence[str]) -> Waiting[bool]:
    """Reads a list or an object that is too long to hold. Any other value is left to be read as text."""
    start = source.position
    if "string" in types.kinds or KINDS.get((yield from source.peek())) not in types.kinds:
        return False
    value = BareValue(call, key, types)
    try:
        yield from JsonReader(source, breaks).value(value.write_json, 1, types)
    except DamagedError:
        if value.is_streaming:
            raise
    if not value.is_streaming:
        source.rewind(start)
    return value.is_streaming
