"""A strict tool's schema as a list of parameters, for the formats that give each a tag of its own."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nybble._constraints.kinds import JsonSchema
from nybble._text.constrained.bare_values import assertions, branches
from nybble._text.constrained.writer import GrammarWriter
from nybble._text.rules import Tool

_LIST_KEYWORDS = frozenset(("type", "properties", "required", "additionalProperties"))
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$(ref|dynamicRef|recursiveRef)": "(?!#/(\$defs|definitions)/)')
# Each parameter with a reference takes its own copy of the definitions.
_MAX_COPIED_CHARACTERS = 1 << 17
_MAX_PARAMETERS = 256
_MAX_STEPS = 20_000  # For all tools together.


class Parameter(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def listed_parameters(grammar: GrammarWriter, tool: Tool, barred: str) -> list[Parameter] | None:
    """None if the arguments have to be written as one JSON object."""
    listing = listing_of(tool.parameters, barred) if grammar.steps < _MAX_STEPS else None
    if listing is None or not _can_be_split(tool.parameters, listing):
        return None
    required = set(listing.get("required", ()))
    return [
        Parameter(key, schema, key in required)
        for key, schema in listing.get("properties", {}).items()
        if schema is not False or key in required
    ]


def json_value(grammar: GrammarWriter, schema: Any, tool: Tool, **keywords: Any) -> str:
    """One parameter's value as JSON, which also has to fit the `keywords`."""
    whole: dict[str, Any] = {"allOf": [schema], **keywords}
    if _has_reference(schema):
        whole |= {key: tool.parameters[key] for key in _DEFINITIONS if key in tool.parameters}
    return grammar.part(JsonSchema(whole, closes_objects=True, label=tool.label))


def listing_of(root: Mapping[str, Any], barred: str) -> Mapping[str, Any] | None:
    """The object's schema, if all that it does is to list parameters, with no `barred` character in a key."""
    listing, *others = branches(root, root)
    if others or not isinstance(listing, Mapping) or not assertions(listing) <= _LIST_KEYWORDS:
        return None
    properties, required = listing.get("properties", {}), listing.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        return None
    if len(properties) > _MAX_PARAMETERS or not all(
        isinstance(key, str) and set(barred).isdisjoint(key) for key in properties
    ):
        return None
    if listing.get("type", "object") != "object":
        return None
    is_open = listing.get("additionalProperties", "properties" not in listing and bool(root)) is not False
    has_required = all(isinstance(key, str) and key in properties for key in required)
    return listing if has_required and (properties or not is_open) else None


def _can_be_split(root: Mapping[str, Any], listing: Mapping[str, Any]) -> bool:
    """Whether each parameter's schema means the same with only the definitions beside it."""
    text = json.dumps(root)
    copies = sum(map(_has_reference, listing.get("properties", {}).values()))
    return not _OTHER_REFERENCE.search(text) and max(copies, 1) * len(text) <= _MAX_COPIED_CHARACTERS


def _has_reference(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)
