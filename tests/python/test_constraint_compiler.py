"""What compiles to what, and what is refused."""

import re
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from nybble._constraints import limits
from nybble._constraints.compiler import GrammarCompiler
from nybble._constraints.kinds import ConstraintError, Grammar, JsonSchema, Lark, OneOf, Regex
from nybble._constraints.vocabulary import marker
from nybble._text.codec import TextCodec
from text_files import write_byte_tokenizer

NULL = {"type": "null"}


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return TextCodec(write_byte_tokenizer(tmp_path_factory.mktemp("text")), 1000)


@pytest.fixture
def compiler(codec):
    return GrammarCompiler(codec, 288)


def nested(depth):
    schema = NULL
    for _ in range(depth - 1):
        schema = {"properties": {"a": schema}}
    return schema


def chain(length):
    links = {str(link): {"type": "array", "items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): NULL}}


def holds_itself():
    schema = {}
    schema["items"] = schema
    return schema


ACCEPTED = {
    "bounded whitespace": (
        JsonSchema({"type": "object"}),
        ['{"a": 1}', '{\n    "a":1\n}'],
        [" {}", "{} ", "{  }", "{\n\n}", "{\n" + " " * 41 + "}"],
    ),
    "markup is no text": (JsonSchema({"type": "string"}), ['"<|"'], ['"<|stop|>"']),
    "an old draft's name": (
        JsonSchema({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}),
        ["1"],
        ["2"],
    ),
    "keywords that ask for nothing": (
        JsonSchema({"uniqueItems": False, "propertyNames": {"type": "string"}, "x-own": 1, "title": "T"}),
        ["[1,1]"],
        [],
    ),
    "names that look like keywords": (
        JsonSchema({"properties": {"extends": {"const": {"$schema": 1}}}}, closes_objects=True),
        ['{"extends":{"$schema":1}}'],
        ['{"extends":{}}', '{"b":1}'],
    ),
    "objects that add up stay open": (
        JsonSchema(
            {"allOf": [{"properties": {name: NULL}, "required": [name]} for name in "ab"]}, None, True
        ),
        ['{"a":null,"b":null}'],
        ['{"a":null}'],
    ),
    "the bounds of int64": (
        JsonSchema({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
        ["-5", str(2**53)],
        [str(2**63)],
    ),
    "escapes": (
        JsonSchema({"type": "string", "maxLength": 2}),
        [r'"\u00e9\ud83d\ude00"', r'"\u001b\n"'],
        [r'"\ud800"', r'"\u00e9ab"'],
    ),
    "a listed key cannot be disguised": (
        JsonSchema({"properties": {"a": NULL}}),
        ['{"a":null,"b":1}', r'{"é\n":1}'],
        ['{"a":1}', r'{"\u0061":1}'],
    ),
    "real days": (
        JsonSchema({"type": "string", "format": "date"}),
        ['"2024-02-29"', '"2000-02-29"', '"2023-02-28"', '"0001-12-31"'],
        ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"', '"2023-04-31"'],
    ),
    "real times": (
        JsonSchema({"anyOf": [{"type": "string", "format": name} for name in ("date-time", "time")]}),
        ['"2024-02-29T10:00:59Z"', '"23:59:59.5+01:00"'],
        ['"2023-02-29T10:00:00Z"', '"2023-02-28T10:00:60Z"', '"10:00:60Z"'],
    ),
    "the deepest schema": (JsonSchema(nested(limits.SCHEMA_DEPTH)), ["{}"], ["{"]),
    "a long chain of references": (JsonSchema(chain(300)), ["[[]]"], ["[1]"]),
    "many optional properties": (
        JsonSchema({"properties": {f"p{index}": NULL for index in range(700)}}),
        ['{"p699":null}'],
        ['{"p699":1}'],
    ),
    "a regex stays a regex": (Regex('a/\nx: /"'), ['a/\nx: /"'], ["a"]),
    "a choice stays text": (OneOf(['" | "', "\x00\x7f😀\\"]), ['" | "', "\x00\x7f😀\\"], ["", " | "]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_grammar_matches_what_it_should(codec, compiler, name):
    constraint, good, bad = ACCEPTED[name]
    grammar = compiler.compile(constraint)
    matched = [text for text in good + bad if grammar.allows(codec.encode(text).token_ids)[1]]
    assert matched == good


def test_rules_take_in_parts_and_markup(codec, compiler):
    rules = f"start: @first {marker(codec.tokenizer, '<|user|>')} @second {marker(codec.tokenizer, '<b>')}"
    grammar = compiler.compile(Lark(rules, {"first": Grammar('root ::= "a"+'), "second": JsonSchema(NULL)}))
    assert grammar.allows(codec.encode("aa<|user|>null<b>").token_ids) == (10, True)
    assert grammar.allows(codec.encode("aa<|system|>").token_ids) == (2, False)


REFUSED = {
    "a keyword": (JsonSchema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    "one of draft 3": (JsonSchema({"items": {"divisibleBy": 2}}), "divisibleBy"),
    "leniency": (JsonSchema({"not": NULL, "x-guidance": {"lenient": True}}), '["not"]'),
    "a format": (JsonSchema({"type": "string", "format": "colour"}), "Unknown format: colour"),
    "another document": (JsonSchema({"$ref": "urn:elsewhere"}), "does not fetch"),
    "an inexact integer": (JsonSchema({"enum": [[2**53 + 1]]}), "beyond 2**53"),
    "no JSON": (JsonSchema("{"), "is not valid JSON"),
    "a set": (JsonSchema({"enum": {1}}), "it holds a set"),
    "a surrogate": (Regex("\ud800"), "is not valid JSON text"),
    "no choice": (OneOf([]), "is empty"),
    "look-ahead": (Regex("x" * 5000 + "(?=a)"), "look-around"),
    "broken GBNF": (Grammar('root ::= ("a'), "is neither GBNF nor Lark"),
    "no rollback": (Grammar("start: x\nx[max_tokens=3]: /.*/"), "max_tokens="),
    "a temperature": (Grammar("start: x\nx[temperature=0.5]: /.*/"), "sets a temperature"),
    "huge": (JsonSchema({"enum": ["a" * 1000] * 1100}), "limit of 1 MiB"),
    "deep": (JsonSchema(nested(limits.SCHEMA_DEPTH + 1)), "deeper than the limit"),
    "deeper than Python goes": (JsonSchema(nested(100_000)), "deeper than the limit"),
    "a cycle of objects": (JsonSchema(holds_itself()), "Circular reference"),
    "a reference to itself": (JsonSchema({"$ref": "#"}), "no text matches it"),
    "a cycle of references": (
        JsonSchema(
            {
                "items": {"$ref": "#/$defs/a"},
                "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}},
            }
        ),
        "leads only back to itself",
    ),
    "past the stack": (JsonSchema(chain(10_000)), "too deeply"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_quick_and_says_why(compiler, name):
    def seconds():
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    constraint, reason = REFUSED[name]
    before = seconds()
    with pytest.raises(ConstraintError, match=f"(?s)^the constraint .*{re.escape(reason)}"):
        compiler.compile(constraint)
    assert seconds() - before < 5


def test_time_is_limited(compiler, monkeypatch):
    """Under the usual limit, a fast machine reaches one of llguidance's own first."""
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.05)
    with pytest.raises(ConstraintError, match=r"longer to compile than the limit of 0\.05 s"):
        compiler.compile(Regex("((a{1000}){1000}){1000}"))


def test_memory_is_limited(compiler, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_BYTES", 48 << 20)
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 20)
    with pytest.raises(ConstraintError, match="more memory to compile than the limit of 48 MiB"):
        compiler.compile(JsonSchema({"enum": [f"value {index}" for index in range(60_000)]}))


def test_an_error_names_the_part_at_fault(compiler):
    parts = {"a": JsonSchema(NULL, label="tools[0]"), "b": JsonSchema({"not": NULL}, label="tools[1]")}
    with pytest.raises(ConstraintError) as caught:
        compiler.compile(Lark("start: @a | @b", parts))
    assert caught.value.label == "tools[1]"


def test_requests_share_a_grammar_until_it_is_the_oldest(compiler, monkeypatch):
    monkeypatch.setattr(limits, "CACHED_GRAMMARS", 1)
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(compiler.compile, [Regex("a")] * 4)
    assert all(other is first for other in others)
    compiler.compile(Regex("b"))
    assert compiler.compile(Regex("a")) is not first
