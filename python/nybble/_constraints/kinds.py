"""What a reply may be held to. These are plain data: nothing is checked until they are compiled."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nybble._core import Error


class ConstraintError(Error):
    """A constraint that cannot be honoured. `label` is that of the part at fault."""

    def __init__(self, label: str, reason: str) -> None:
        super().__init__(label, reason)
        self.label = label
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.label} {self.reason}"


@dataclass(frozen=True)
class _Labelled:
    # Errors start with it, so it should be the user's name for the thing, such as "response_format".
    label: str = field(default="the constraint", kw_only=True)


@dataclass(frozen=True)
class JsonSchema(_Labelled):
    """One JSON value, with no whitespace before or after it."""

    schema: Mapping[str, Any] | bool | str  # A str is the schema's JSON text.
    # A regex for each gap between JSON's tokens. None allows a space, or an indented line. "" gives the one
    # line that json.dumps writes.
    whitespace: str | None = None
    # Whether an object that lists its properties, and is silent about others, has no others.
    closes_objects: bool = False


@dataclass(frozen=True)
class Regex(_Labelled):
    """It must match the whole text."""

    pattern: str
    # A tag that follows the text. The text then never holds that tag, with or without its blanks.
    ending: str = ""
    may_hold_ending: bool = False  # It may, if a token of markup comes next and so shows where it ends.

    @property
    def barred(self) -> str:
        return "" if self.may_hold_ending else self.ending.strip()


@dataclass(frozen=True)
class OneOf(_Labelled):
    texts: Sequence[str]


@dataclass(frozen=True)
class Grammar(_Labelled):
    """A user's grammar, in GBNF or Lark."""

    text: str


@dataclass(frozen=True)
class Lark(_Labelled):
    """Our own rules around other constraints, in llguidance's Lark. The reply is the rule `start`.

    A rule takes in a part as `@name`. All parts share one space of names, however they nest. No string or
    regex matches a token of markup: `marker` names one. The request's end tokens may follow once `start` is
    complete, and come sooner only where a rule names them.
    """

    rules: str
    parts: Mapping[str, "Constraint"] = field(default_factory=dict)


Constraint: TypeAlias = JsonSchema | Regex | OneOf | Grammar | Lark

ANY_OBJECT: Mapping[str, Any] = {"type": "object"}


def literal(text: str) -> str:
    """Lark for exactly this text, which must not be empty."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escape_regex(text: str) -> str:
    """In Rust's syntax, which lacks some of the escapes that `re.escape` writes."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda match: rf"\x{ord(match[0]):02x}", text)
