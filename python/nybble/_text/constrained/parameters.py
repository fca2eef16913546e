"""A call's arguments as Qwen3-Coder's <parameter> tags, or as JSON if the schema is more than a list."""

import re
from dataclasses import replace
from typing import Any

from nybble._constraints.kinds import literal
from nybble._text.constrained.bare_values import INITIALS, Spellings
from nybble._text.constrained.json_arguments import JSON_ARGUMENTS, Arguments
from nybble._text.constrained.listing import json_value, listed_parameters, listing_of
from nybble._text.constrained.reader import copy_through, expect, text_through
from nybble._text.constrained.writer import GrammarWriter, either
from nybble._text.parsing.bare_value import BareValue
from nybble._text.parsing.call import Call
from nybble._text.parsing.json_reader import DamagedError
from nybble._text.parsing.json_text import escape
from nybble._text.parsing.source import Source, Waiting
from nybble._text.rules import Tool

_OPEN, _AFTER_KEY, _CLOSE = "<parameter=", ">\n", "</parameter>"
_END = f"\n{_CLOSE}\n"
# Models leave out the first line break, above all after an empty value. They may not if lengths count.
_ENDS = (_END, _END[1:])
_ANY_LENGTH = (0, None)
_ANY_KEY = r"/[^<>\n]{1,256}/"
_BARRED_IN_KEYS = "\n"


def _write(grammar: GrammarWriter, tool: Tool) -> str:
    if not tool.is_strict:
        head = grammar.terminal(f"{literal(_OPEN)} {_ANY_KEY} {literal(_AFTER_KEY)}")
        return f"({head} {_text(grammar, _ANY_LENGTH, '')})*"
    listed = listed_parameters(grammar, tool, _BARRED_IN_KEYS)
    if listed is None:
        return JSON_ARGUMENTS.write(grammar, tool) + r' "\n"'
    return " ".join(
        f"({literal(_OPEN + key + _AFTER_KEY)} {_value(grammar, key, schema, tool)})"
        + "?" * (not is_required)
        for key, schema, is_required in listed
    )


def _value(grammar: GrammarWriter, key: str, schema: Any, tool: Tool) -> str:
    if key in tool.patterns:
        return grammar.part(replace(tool.patterns[key], ending=_END))
    spellings = Spellings(schema, tool.parameters, _CLOSE)
    grammar.steps += spellings.steps
    containers = sorted(spellings.containers)
    choices = []
    if spellings.words:
        words = either(literal(word + "\n") for word in spellings.words)
        choices.append(grammar.shortest(f"{words} {literal(_END[1:])}"))
    if spellings.lengths:
        choices.append(_text(grammar, spellings.lengths, "".join(INITIALS[kind] for kind in containers)))
    if spellings.has_json:
        value = json_value(grammar, schema, tool, **({"type": containers} if spellings.lengths else {}))
        choices.append(f"{value} {literal(_END)}")
    return either(choices)


def _text(grammar: GrammarWriter, lengths: tuple[int, int | None], barred_initials: str) -> str:
    """With its closing tag."""
    least, most = lengths
    first = f"[^{re.escape(barred_initials)}]" if barred_initials else "."
    rest = f".{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    end = _END[1:] if lengths == _ANY_LENGTH else _END
    return grammar.shortest(f"/(?s:{first}{rest})/{'?' * (least == 0)} {literal(end)}")


def _read(source: Source, call: Call, tool: Tool) -> Waiting[None]:
    if (yield from source.peek()) == "{":
        yield from JSON_ARGUMENTS.read(source, call, tool)
        return (yield from expect(source, "\n"))
    listing = listing_of(tool.parameters, _BARRED_IN_KEYS) if tool.is_strict else None
    properties = listing.get("properties", {}) if listing else {}
    while (yield from source.take(_OPEN)):
        key = yield from text_through(source, _AFTER_KEY)
        if key in properties:
            yield from _read_strict_value(
                source, call, key, Spellings(properties[key], tool.parameters, _CLOSE)
            )
        else:
            yield from _read_any_value(source, call, key)
    if not (yield from source.sees(["</"])):
        raise DamagedError  # More parameters may have been to come.
    call.close()


def _read_strict_value(source: Source, call: Call, key: str, spellings: Spellings) -> Waiting[None]:
    if word := (yield from source.take(*[word + _END for word in spellings.words])):
        return call.add_argument(key, spellings.words[word.removesuffix(_END)])
    call.begin_argument(key)
    if spellings.is_json((yield from source.peek())):
        return (yield from copy_through(source, [_END], call.write))
    call.write('"')
    least, _ = spellings.lengths or _ANY_LENGTH
    if least:  # The grammar takes no tag for the end before then.
        yield from source.peek(least - 1)
        call.write(escape(source.advance(least)))
    ends = _ENDS if spellings.lengths == _ANY_LENGTH else [_END]
    yield from copy_through(source, ends, lambda text: call.write(escape(text)))
    call.write('"')


def _read_any_value(source: Source, call: Call, key: str) -> Waiting[None]:
    value = BareValue(call, key, call.types(key))
    try:
        yield from copy_through(source, _ENDS, value.write_text)
    except DamagedError:
        value.stream_as_string()
        raise
    value.close_text()


PARAMETERS = Arguments(_write, _read)
