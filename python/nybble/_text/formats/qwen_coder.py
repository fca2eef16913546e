"""Qwen3-Coder's format.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Nothing in a value is escaped. So its type comes from the tool's schema, and whether a marker ends it depends
on what follows the marker.
"""

import re
from collections.abc import Sequence

from nybble._core import Error
from nybble._text.constrained.parameters import PARAMETERS
from nybble._text.constrained.tags import CallLayout
from nybble._text.formats.history import Message, with_objects_as_arguments
from nybble._text.formats.tagged import TaggedFormat
from nybble._text.parsing.bare_value import BareValue, streams_json
from nybble._text.parsing.call import Call
from nybble._text.parsing.json_call import read_json_call
from nybble._text.parsing.json_reader import KINDS, DamagedError, JsonReader
from nybble._text.parsing.schema_types import Types
from nybble._text.parsing.source import MAX_JUNK, Source, Waiting, all_but
from nybble._text.parsing.tags import CallSyntax
from nybble._text.tokenizer import Tokenizer

_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_MARKERS = (_PARAMETER, _PARAMETER_END, _FUNCTION, _FUNCTION_END, _CALL, _CALL_END)
_CUT_ENDS = [f"{_PARAMETER_END[:-1]}\n{marker}" for marker in (_PARAMETER, _FUNCTION_END)]
_MAX_NAME_CHARACTERS = 256
_TEXT = all_but("<\n")
# What Qwen3.5's template refuses, and what Qwen3's does instead. Without a query, no reasoning is stale.
_REFUSALS = {
    "System message must be at the beginning.": (r"{{- '<|im_start|>system\n' + content + '<|im_end|>\n' }}"),
    "No user query found in messages.": "{%- set ns.last_query_index = -1 %}",
}
_REFUSAL = re.compile(r"{{-? *raise_exception\((['\"])(.*?)\1\) *-?}}")


class _FunctionReader:
    def __init__(self, source: Source, call: Call) -> None:
        self._source = source
        self._call = call
        self._keys: set[str] = set()
        self._examples = 0  # How many quoted calls are open within the value.
        # What `_look_ahead` last found, and where.
        self._ahead, self._ahead_position = "", 0

    def read(self) -> Waiting[None]:
        source, call = self._source, self._call
        name, size = yield from self._header(_FUNCTION)
        if not call.accepts(name):
            raise DamagedError
        source.position += size
        blanks, brace = yield from source.gap("{")
        if brace and not blanks.strip():
            return (yield from self._read_json_arguments())
        while True:
            junk, marker = yield from source.gap(_MARKERS)
            key, size = (yield from self._header(_PARAMETER, len(junk))) if marker == _PARAMETER else ("", 0)
            if not key and marker != _FUNCTION_END and not (self._keys and marker == _PARAMETER_END):
                break
            call.stray.append(junk)
            source.position += len(junk) + (size if key else len(marker))
            if key:
                self._keys.add(key)
                yield from self._read_value(key)
            elif marker == _FUNCTION_END:
                break
        if not self._keys and (marker != _FUNCTION_END or (junk.strip() and not call.is_marked)):
            raise DamagedError  # A header alone is no call.
        call.close()

    def _read_json_arguments(self) -> Waiting[None]:
        """An object in the place of the parameters."""
        ends = (_FUNCTION_END, _CALL_END)
        yield from JsonReader(self._source, ["\n" + end for end in ends]).arguments(self._call, ends)
        junk, end = yield from self._source.gap(ends)
        if end == _FUNCTION_END:
            self._call.stray.append(junk)
            self._source.position += len(junk + end)

    def _header(self, marker: str, offset: int = 0) -> Waiting[tuple[str, int]]:
        """Looks at a tag's name, which is empty if there is none, and at the tag's length."""
        name, end = yield from self._source.gap((">", "\n", "<"), offset + len(marker), _MAX_NAME_CHARACTERS)
        size = len(marker) + len(name) + (end == ">")
        return name.strip(" \"'") if end else "", size

    def _read_value(self, key: str) -> Waiting[None]:
        source, types = self._source, self._call.types(key)
        yield from source.take("\n", "\r\n")
        if (yield from streams_json(source, self._call, key, types, ["\n" + _PARAMETER_END])):
            return
        value = BareValue(self._call, key, types)
        self._examples = 0
        while (yield from source.peek()):
            if text := source.run(_TEXT):
                value.write_text(text)
                continue
            line_break = yield from source.take("\n")
            marker = yield from source.sees(_MARKERS)
            is_cut_end = line_break and (yield from source.sees(_CUT_ENDS))
            if is_cut_end or (marker and (yield from self._ends_value(marker, types))):
                yield from source.take(_PARAMETER_END, _PARAMETER_END[:-1])
                value.close_text()
                return
            value.write_text(line_break + source.advance(len(marker)) or source.advance(1))
        value.stream_as_string()
        raise DamagedError

    def _ends_value(self, marker: str, types: Types) -> Waiting[bool]:
        source = self._source
        is_word = source.is_in_sentence()
        if marker in (_FUNCTION, _CALL) and types.kinds.isdisjoint(KINDS.values()):
            return not is_word  # A number or a boolean quotes nothing, so the next call has begun.
        if marker == _FUNCTION:
            self._examples += yield from self._sees_function()
        if marker in (_FUNCTION, _CALL):
            return False
        before = source.between(source.position - MAX_JUNK, source.position)
        if marker == _CALL_END and before.rstrip().endswith(_FUNCTION_END):
            return False  # That one was quoted, or the value would have ended there.
        if marker == _PARAMETER:
            key, _ = yield from self._header(_PARAMETER)
            if not key or is_word or self._examples:
                return False
            if "string" not in types.kinds or (key not in self._keys and self._call.types(key).is_declared):
                return True
            # Any other key is quoted, if the value does have an end of its own.
            return key not in self._keys and (yield from self._look_ahead(marker)) != _PARAMETER_END
        junk, following = yield from source.gap(_MARKERS, len(marker))
        # A real marker is close to the next one or to the reply's end.
        is_far = not following and len(junk) > MAX_JUNK
        if (is_word and junk.strip()) or (is_far and marker != _CALL_END):
            return False
        if marker == _PARAMETER_END and following == _PARAMETER:
            key, _ = yield from self._header(_PARAMETER, len(marker + junk))
            return bool(key) and not self._examples
        ahead = yield from self._look_ahead(marker)
        if self._examples and ahead:
            self._examples -= marker == _FUNCTION_END
            return False
        return ahead != _PARAMETER_END

    def _sees_function(self) -> Waiting[bool]:
        """Whether a call's body begins here, and not only a mention of its tag."""
        name, size = yield from self._header(_FUNCTION)
        blanks, following = yield from self._source.gap(_MARKERS, size)
        return bool(name) and not blanks.strip() and following in (_PARAMETER, _FUNCTION_END)

    def _look_ahead(self, marker: str) -> Waiting[str]:
        """Which comes first after this marker: another end of a value, another call, or neither."""
        source, start = self._source, self._source.position
        if start < self._ahead_position:
            return self._ahead
        source.position += len(marker)
        while found := (yield from source.seek((_PARAMETER_END, _FUNCTION, "\n" + _CALL))):
            if found == _FUNCTION:
                if (yield from self._sees_function()):
                    break
            elif found != _PARAMETER_END:
                break
            else:
                blanks, following = yield from source.gap(_MARKERS, len(found))
                if following in (_PARAMETER, _FUNCTION_END, _CALL_END) and not blanks.strip():
                    break
            source.position += len(found)
        self._ahead, self._ahead_position = found, source.position
        source.rewind(start)
        return found


def _read_function(source: Source, call: Call) -> Waiting[None]:
    return _FunctionReader(source, call).read()


def _function_head(name: str) -> str:
    if "\n" in name:
        raise Error("a tool's name may not hold a line break")
    return f"{_FUNCTION}{name}>\n"


class QwenCoder(TaggedFormat):
    assistant_markers = (*TaggedFormat.assistant_markers, _CALL, _CALL_END)
    syntax = CallSyntax(
        openers=(_CALL,),
        before=("[",),
        bodies={_FUNCTION: _read_function, "{": read_json_call},
        after=(",", "]"),
        closers=(_CALL_END,),
    )
    layout = CallLayout(
        openers=(_CALL,),
        before="\n",
        head=_function_head,
        arguments=PARAMETERS,
        tail=_FUNCTION_END,
        end="\n",
        closer=_CALL_END,
    )

    @staticmethod
    def matches(tokenizer: Tokenizer, source: str) -> bool:
        return all(marker in source for marker in (_CALL, _FUNCTION, _PARAMETER))

    @staticmethod
    def mend(source: str) -> str:
        return _REFUSAL.sub(lambda match: _REFUSALS.get(match[2], match[0]), source)

    def arrange(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [with_objects_as_arguments(message) for message in messages]
