"""What stands between <tool_call> tags: JSON as Hermes and Qwen3 write it, or Qwen3-Coder's XML."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec

# The JSON schema of each function's parameters, by the function's name.
Functions: TypeAlias = Mapping[str, Mapping[str, Any]]

_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def parse_call(text: str, functions: Functions) -> tuple[str, str] | None:
    """The function's name and its arguments as JSON, or None if the text is not a call."""
    if xml := _XML_FUNCTION.fullmatch(text.strip()):
        name, schema = xml[1], functions.get(xml[1], {})
        arguments = {key: _typed(value, schema, key) for key, value in _XML_PARAMETER.findall(xml[2])}
    else:
        call = json_or_text(text)
        if not isinstance(call, dict):
            return None
        name, arguments = call.get("name"), call.get("arguments", {})
        if isinstance(arguments, str):
            arguments = json_or_text(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    return name, json.dumps(arguments, ensure_ascii=False)


def json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text)  # Unlike json, it refuses NaN and lone surrogates.
    except (msgspec.DecodeError, RecursionError):
        return text


def _typed(value: str, schema: Mapping[str, Any], key: str) -> Any:
    """XML does not quote strings, so only the schema can tell "1" from 1."""
    try:
        declared = schema["properties"][key]
        types = [option["type"] for option in declared.get("anyOf", [declared])]
    except (AttributeError, KeyError, TypeError):
        return value
    if any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in types):
        return value
    # The template writes Python's spelling of these into earlier calls, and the model copies it.
    return json_or_text({"True": "true", "False": "false", "None": "null"}.get(value, value))
