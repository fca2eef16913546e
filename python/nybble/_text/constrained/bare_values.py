"""How a strict tool's values are spelled where strings have no quotes, so that each has just one reading.

What cannot be checked bare, such as a string with a pattern, is written as JSON.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nybble._text.parsing.json_text import quote
from nybble._text.parsing.schema_types import reference_target

_ANNOTATIONS = frozenset(
    (
        *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"),
        *("$comment", "$schema", "$defs", "definitions"),
    )
)
# These say something of a value of any type.
_GENERAL = frozenset(("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"))
# Some templates show earlier calls with Python's spellings, and the model copies them.
_CONSTANTS = {"null": ("null", "None"), "true": ("true", "True"), "false": ("false", "False")}
_TYPE_OF = {str: "string", bool: "boolean", type(None): "null"}
INITIALS = {"array": "[", "object": "{"}
# A schema is walked on the server's event loop. One that takes longer is left to JSON.
_MAX_STEPS = 100
_MAX_KEYWORDS = 50
_MAX_WORDS = 2000
# To count bare text, llguidance has to try every token at every step. It has a short cut for JSON's strings.
_MAX_COUNTED_CHARACTERS = 256


def assertions(schema: Mapping[str, Any]) -> set[str]:
    return {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}


def branches(schema: Any, root: Mapping[str, Any]) -> Iterator[Any]:
    """Schemas of which a value needs to fit any one, each with at most one type. None is one not followed."""
    pending = [schema]
    for _ in range(_MAX_STEPS):
        schema = pending.pop()
        if isinstance(schema, Mapping) and len(schema) > _MAX_KEYWORDS:
            schema = None
        keys = assertions(schema) if isinstance(schema, Mapping) else set()
        inner = schema[min(keys)] if len(keys) == 1 else None
        if keys == {"$ref"}:
            pending.append(reference_target(root, inner))
        elif isinstance(inner, list) and (keys == {"anyOf"} or (keys == {"allOf"} and len(inner) == 1)):
            pending += reversed(inner[: _MAX_STEPS + 1] or [None])
        elif "type" in keys and isinstance(schema["type"], list) and 0 < len(schema["type"]) < _MAX_STEPS:
            pending += [{**schema, "type": name} for name in schema["type"]]
        else:
            yield {} if schema is True else schema
        if not pending:
            return
    yield None


class Spellings:
    """Of one parameter. A value is read as one of `words`, or else as JSON if `is_json`, or else as text."""

    def __init__(self, schema: Any, root: Mapping[str, Any], end: str | None) -> None:
        """No bare value may hold `end`, if text is what ends one."""
        self.words: dict[str, str] = {}  # With the JSON of each.
        self.lengths: tuple[int, int | None] | None = None  # The least and most, if any text will do.
        self.containers: set[str] = set()  # The types that are told from text by their first character.
        self._needs_json = False
        self._end = end
        self._spare_words = _MAX_WORDS
        are_known = [self._add(branch) for branch in branches(schema, root)]
        if not all(are_known):
            self.lengths, self._needs_json = None, True
        self.steps = (len(are_known) if all(are_known) else _MAX_STEPS) + _MAX_WORDS - self._spare_words

    @property
    def has_json(self) -> bool:
        return bool(self.containers) if self.lengths else self._needs_json or not self.words

    @property
    def strings(self) -> list[str]:
        """The words that stand for themselves."""
        return [word for word, value in self.words.items() if value.startswith('"')]

    @property
    def has_other_values(self) -> bool:
        """Than `strings`, and text of `lengths`."""
        return self._needs_json or bool(self.containers) or len(self.strings) < len(self.words)

    def is_json(self, initial: str) -> bool:
        return not self.lengths or any(initial == INITIALS[kind] for kind in self.containers)

    def _add(self, schema: Any) -> bool:
        """False if it is not known what the schema allows."""
        if not isinstance(schema, Mapping) or not _GENERAL.isdisjoint(schema):
            return False
        keys, kind = assertions(schema), schema.get("type")
        if not isinstance(kind, str | None):
            return False
        if "enum" in keys or "const" in keys:
            values = schema.get("enum") if "enum" in keys else [schema["const"]]
            if len(keys - {"type"}) > 1 or not isinstance(values, list) or len(values) > self._spare_words:
                return False
            self._spare_words -= len(values)
            self._add_words(values, kind)
        elif kind in ("null", "boolean"):
            self._add_words([None, True, False], kind)
        elif kind == "string" or not keys:
            self.containers.update(() if kind else INITIALS)
            return self._add_text(schema)
        else:
            self.containers.update([kind] if kind in INITIALS else ())
            self._needs_json = True
            return kind is not None
        return True

    def _add_words(self, values: list[Any], kind: str | None) -> None:
        for value in values:
            if type(value) not in _TYPE_OF or (isinstance(value, str) and self._end and self._end in value):
                self._needs_json = True
            elif kind in (None, _TYPE_OF[type(value)]):
                for word in _CONSTANTS.get(quote(value), [value]):
                    # The string "None" keeps its spelling, since null has another.
                    if isinstance(value, str) or word not in self.words:
                        self.words[word] = quote(value)

    def _add_text(self, schema: Mapping[str, Any]) -> bool:
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if "pattern" in schema or "format" in schema or least not in range(_MAX_COUNTED_CHARACTERS + 1):
            return False
        if most is not None and most not in range(max(int(least), 1), _MAX_COUNTED_CHARACTERS + 1):
            return False
        self.lengths = self.lengths or (int(least), most and int(most))
        return True
