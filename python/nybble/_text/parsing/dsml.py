"""DSML, in which DeepSeek-V4 writes its calls. Here D stands for its one token, `DSML` between bars.

    <Dtool_calls>
    <Dinvoke name="NAME">
    <Dparameter name="KEY" string="true">VALUE</Dparameter>
    </Dinvoke>
    </Dtool_calls>

A block has an invoke for each call. VALUE is unescaped text if string is true, and JSON if it is false.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from nybble._text.parsing.bare_value import BareValue, streams_json
from nybble._text.parsing.call import Call
from nybble._text.parsing.json_reader import KINDS, DamagedError, JsonReader, Write
from nybble._text.parsing.json_text import decode
from nybble._text.parsing.source import Source, Waiting, all_but
from nybble._text.parsing.tags import CallSyntax

DSML = "\uff5cDSML\uff5c"

# The token is read as a lone surrogate. So in a call that is made of tokens, the same characters are data.
_SIGN = "\ud800"
# The first is right. The model also slips into V3.2's, and misspells its own.
_BLOCK_NAMES = ("tool_calls", "function_calls", "toolcalls", "tool_call")
_END_WITHOUT_TOKEN = "</parameter>"
_ATTRIBUTE = re.compile(r"""\s+(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"'>/]+))""")
_INSIDE_TAG = re.compile(rf"(?P<element>\w*)(?:{_ATTRIBUTE.pattern})*\s*(?P<slash>/)?")
_MAX_TAG_CHARACTERS = 320
_TEXT = all_but("<\n")


@dataclass(frozen=True)
class _Tag:
    # A "cut" one reaches to the reply's end, and may be empty.
    kind: Literal["none", "cut", "block", "invoke", "parameter", "unknown"]
    size: int = 0
    closes: bool = False
    name: str = ""
    is_string: bool | None = None
    is_empty: bool = False  # It ends in "/>".

    def opens(self, *kinds: str) -> bool:
        return self.kind in kinds and not self.closes


class _InvokeReader:
    def __init__(self, marker: str, source: Source, call: Call) -> None:
        self._source = source
        self._call = call
        self._opening, self._closing = f"<{marker}", f"</{marker}"

    def read(self) -> Waiting[None]:
        source, call = self._source, self._call
        head = yield from self._tag()
        if not head.opens("invoke") or not call.accepts(head.name):
            raise DamagedError
        source.position += head.size
        if head.is_empty:
            return call.close()
        blanks, brace = yield from source.gap("{")
        if brace and not blanks.strip():
            return (yield from self._read_json_arguments())
        yield from self._read_parameters()
        call.close()

    def _read_json_arguments(self) -> Waiting[None]:
        """An object in the place of the parameters."""
        yield from JsonReader(self._source, ["\n" + self._closing]).arguments(self._call, [self._closing])
        junk, tag = yield from self._next_tag()
        if tag.closes and tag.kind != "block":
            self._skip(junk, tag)

    def _read_parameters(self) -> Waiting[None]:
        call, has_parameter = self._call, False
        while True:
            junk, tag = yield from self._next_tag()
            if tag.opens("parameter") and tag.name:
                self._skip(junk, tag)
                has_parameter = True
                copy = _copy_nothing if tag.is_empty else self._copy_value
                yield from read_value(self._source, call, tag.name, tag.is_string, copy, [self._closing])
            elif (tag.closes and tag.kind == "block") or (tag.opens("invoke") and has_parameter):
                return
            elif tag.closes:
                self._skip(junk, tag)
                if tag.kind != "parameter":
                    return
            else:
                # More parameters may have been to come, so the call is not closed for the model.
                if tag.kind == "cut" and not junk.strip():
                    self._skip(junk, tag)
                    call.write("")  # Half of a tag is no part of the arguments.
                raise DamagedError

    def _copy_value(self, write: Write) -> Waiting[None]:
        source, examples = self._source, 0  # Of the calls and blocks that the value quotes, those still open.
        while (yield from source.peek()):
            if text := source.run(_TEXT):
                write(source.spelled(text))
                continue
            line_break = len((yield from source.sees("\n")))
            tag = yield from self._tag(line_break)
            if tag.kind == "cut":
                write(source.advance(line_break))
                source.position += tag.size
                break
            if tag.kind != "none" and not examples and (yield from self._is_end_tag(tag, line_break)):
                write(source.advance(line_break))
                source.position += tag.size
                return
            is_word = not line_break and source.is_in_sentence()
            is_outer = tag.kind in ("block", "invoke")
            if not is_word and not examples and (tag.opens("parameter") or (is_outer and tag.closes)):
                return  # The value's own end is missing.
            if is_outer and not is_word:
                examples += -1 if tag.closes else 1
            write(source.spelled(source.advance(line_break + tag.size or 1)))
        raise DamagedError

    def _is_end_tag(self, tag: _Tag, offset: int) -> Waiting[bool]:
        """Whether the tag at `offset` closes the value. It is quoted if the value has another end."""
        if not tag.closes:
            return False
        source, start = self._source, self._source.position
        junk, following = yield from self._next_tag(offset + tag.size)
        goes_on = following.opens("parameter") or (following.closes and following.kind == "invoke")
        if tag.kind != "parameter":
            return goes_on and not junk.strip()
        if junk.strip() and not offset and source.is_in_sentence():
            return False
        if following.kind == "none":
            source.position += offset + tag.size
            yield from source.seek((self._opening, self._closing))
            following = yield from self._tag()
            source.rewind(start)
        return not (following.closes and following.kind == "parameter")

    def _skip(self, junk: str, tag: _Tag) -> None:
        self._call.stray.append(junk)
        self._source.position += len(junk) + tag.size

    def _next_tag(self, offset: int = 0) -> Waiting[tuple[str, _Tag]]:
        """Looks at the next tag, if it is near, and at the text before it."""
        junk, _ = yield from self._source.gap("<", offset)
        return junk, (yield from self._tag(offset + len(junk)))

    def _tag(self, offset: int = 0) -> Waiting[_Tag]:
        """Looks at the tag that starts at `offset`, if one does."""
        source, starts = self._source, (self._opening, self._closing)
        start = yield from source.sees((*starts, _END_WITHOUT_TOKEN), offset)
        if start == _END_WITHOUT_TOKEN:
            return _Tag("unknown", len(start), closes=True)
        if not start:
            rest = source.between(source.position + offset, source.position + offset + len(self._closing))
            is_cut = source.has_ended and any(whole.startswith(rest) for whole in starts)
            return _Tag("cut", len(rest)) if is_cut else _Tag("none")
        text, closes = "", start == self._closing
        while True:
            size = len(start + text)
            more, end = yield from source.gap((">", "\n", *starts), offset + size, _MAX_TAG_CHARACTERS - size)
            text += more
            if not end:
                is_cut = not (yield from source.peek(offset + len(start + text)))
                return _Tag("cut", len(start + text), closes) if is_cut else _Tag("none")
            if match := _INSIDE_TAG.fullmatch(source.spelled(text)):
                return _tag_of(match, len(start + text) + (end == ">"), closes=closes)
            if end != ">":
                return _Tag("none")
            text += end  # It is within a name.


def _tag_of(match: re.Match[str], size: int, *, closes: bool) -> _Tag:
    attributes = {name: "".join(value) for name, *value in _ATTRIBUTE.findall(match[0])}
    tag = _Tag(
        "block" if match["element"] in _BLOCK_NAMES else "unknown",
        size,
        closes,
        attributes.get("name", ""),
        {"true": True, "false": False}.get(attributes.get("string", "").lower()),
        bool(match["slash"]),
    )
    if match["element"] == "invoke":
        return replace(tag, kind="invoke")
    return replace(tag, kind="parameter") if match["element"] == "parameter" else tag


def _copy_nothing(write: Write) -> Waiting[None]:
    yield from ()


def read_value(
    source: Source,
    call: Call,
    key: str,
    is_string: bool | None,
    copy: Callable[[Write], Waiting[None]],
    breaks: Sequence[str] = (),
) -> Waiting[None]:
    """One argument, of the type that the model gives it if the schema allows that, and otherwise converted.

    `copy` writes the text up to the value's end, and raises `DamagedError` if the reply ends first.
    """
    types = call.types(key)
    if is_string is False:
        return (yield from _read_json_value(source, call, key, copy, breaks))
    if is_string and "string" in types.kinds:
        types = replace(types, kinds=frozenset(["string"]))
    value = BareValue(call, key, types)
    try:
        yield from copy(value.write_text)
    except DamagedError:
        value.stream_as_string()
        call.write("")
        raise
    value.close_text()


def _read_json_value(
    source: Source, call: Call, key: str, copy: Callable[[Write], Waiting[None]], breaks: Sequence[str]
) -> Waiting[None]:
    types = call.types(key)
    not_text = replace(types, kinds=types.kinds - {"string"})
    if (yield from streams_json(source, call, key, not_text, breaks)):
        try:
            return (yield from copy(call.stray.append))
        finally:
            call.write("")
    start = source.position
    if (yield from source.peek()) in KINDS:
        try:
            yield from JsonReader(source, breaks).whole_value()  # A tag within its strings is data.
        except DamagedError:
            source.rewind(start)
    pieces = [source.spelled(source.between(start, source.position))]
    try:
        yield from copy(pieces.append)
    except DamagedError:
        call.add_argument(key, "".join(pieces))
        raise
    text = "".join(pieces)
    try:
        call.add_argument(key, types.from_value(decode(text)))
    except ValueError:
        call.add_argument(key, not_text.from_text(text) or types.from_text(text))


def _read_invoke(marker: str, source: Source, call: Call) -> Waiting[None]:
    return _InvokeReader(marker, source, call).read()


SYNTAX = CallSyntax(
    openers=tuple(f"<{marker}{name}>" for marker in (_SIGN, DSML) for name in _BLOCK_NAMES),
    bodies={f"<{marker}invoke": partial(_read_invoke, marker) for marker in (_SIGN, DSML)},
    closers=tuple(f"</{marker}{name}>" for marker in (_SIGN, DSML) for name in _BLOCK_NAMES),
    has_blocks=True,
    signs={DSML: _SIGN},
)
