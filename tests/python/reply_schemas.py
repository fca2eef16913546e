"""Tools and answers that between them take every path through a reply's grammar."""

import json
import re

import jsonschema

from nybble._constraints.kinds import JsonSchema, Lark, OneOf, Regex
from nybble._text.rules import Tool

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "next": {"$ref": "#/$defs/point"}}}
# A schema, and a value that fits it.
VALUES = [
    ({"type": "string"}, '\n 7 "é" </function> \\\n'),
    ({"type": "string"}, ""),
    ({"type": "string", "minLength": 2, "maxLength": 5}, "a\nb"),
    ({"type": "string", "minLength": 1}, "null"),
    ({"type": ["string", "null"], "minLength": 30}, None),
    ({"type": "string", "minLength": 20, "maxLength": 256}, "\n</parameter>\n" + "é" * 242),
    ({"type": ["string", "null"], "description": "x"}, None),
    ({"anyOf": [{"type": "string", "maxLength": 3}, {"type": "array", "items": {"type": "integer"}}]}, [1]),
    ({"anyOf": [{"type": "integer"}, {"enum": ["auto", "1x"]}]}, "auto"),
    ({"enum": ["a", "a\nb", "", "None", "7", 8, None, "\n</parameter>\n"]}, "7"),
    ({"type": "string", "enum": ["7", 8]}, "7"),
    ({"const": 'a" | /.*/ <[1]>'}, 'a" | /.*/ <[1]>'),
    ({"type": "integer", "minimum": 3, "maximum": 99}, 42),
    ({"type": "number"}, -1.5),
    ({"type": "boolean"}, True),
    ({"$ref": "#/$defs/point"}, {"x": 1, "next": {"x": 2}}),
    ({"allOf": [{"$ref": "#/$defs/unit"}], "default": "C"}, "F"),
    ({}, "Any"),
    (True, {"a": "}"}),
]
# Among <parameter> tags, these have to be written as JSON.
QUOTED = [
    {"type": "string", "pattern": "^[a-c]{2}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "maxLength": 5000},
]
DEFINITIONS = {"$defs": {"point": POINT, "unit": {"enum": ["C", "F"]}}}
WHOLE = [
    {},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"anyOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, {"required": ["b"]}]},
    {"properties": {"self": {"$ref": "#"}, "never": False}},
    {"$ref": "#/$defs/point", **DEFINITIONS},
    {"properties": {'a>"\\': {"type": "boolean"}, "": {"const": 1}}, "required": ['a>"\\', ""]},
    {"properties": {"a>\nb": {"type": "boolean"}}, "required": ["a>\nb"]},
]


def one_parameter(schema):
    properties = {"a": schema, "b": {"type": "boolean"}}
    return {"type": "object", "properties": properties, "required": ["a"], **DEFINITIONS}


SCHEMAS = [*map(one_parameter, [*(schema for schema, _ in VALUES), *QUOTED]), *WHOLE]
NAMES = ['f" | /.*/', "f", "f json", "é\\>\x7f", *(f"{letter}1" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ")]
TOOLS = {name: Tool(schema, is_strict=True) for name, schema in zip(NAMES, SCHEMAS, strict=False)}
TOOLS["loose"] = Tool({"properties": {"days": {"type": "integer", "minimum": 99}}, "not": {}})
ANSWERS = [
    (JsonSchema({"required": ["name"], "type": "object"}), lambda text: "name" in json.loads(text)),
    (Regex(r"\n[ab]{1,3}\s"), re.compile(r"\n[ab]{1,3}\s").fullmatch),
    (OneOf([" a", "[1]", "<b>"]), [" a", "[1]", "<b>"].__contains__),
    (
        Lark('start: "(" start? ")"'),
        lambda text: text == "(" * (len(text) // 2) + ")" * (len(text) // 2) != "",
    ),
]


def check_calls(calls, rules, text):
    for name, arguments in calls:
        assert isinstance(arguments, dict), text
        if rules.tools[name].is_strict:
            assert jsonschema.Draft202012Validator(rules.tools[name].parameters).is_valid(arguments), text
    assert len(calls) <= 1 or rules.allows_parallel_calls, text
