"""Each format's grammar allows what its model would write, and all that it allows is read as valid."""

import functools
import json
import random

import pytest

from nybble._constraints.kinds import ConstraintError, JsonSchema
from nybble._text.reply import ReplyStart
from nybble._text.rules import ReplyRules, Tool
from reply_formats import ANALYSIS, FINAL, NEXT, SCHEMA, TOKENS, parse, write_call
from reply_grammars import Model
from reply_schemas import ANSWERS, TOOLS, VALUES, check_calls, one_parameter

# A format, and whether its tags are tokens. gpt-oss is known by having them.
KINDS = [(name, True) for name in TOKENS] + [(name, False) for name in TOKENS if name != "harmony"]
CALLING = [kind for kind in KINDS if kind[0] != "plain"]
TURN, IN_REASONING, IN_ANSWER = map(ReplyStart, ("turn", "reasoning", "answer"))
OSLO = {"city": "Oslo", "days": 3}
WEATHER = {"weather": Tool({**SCHEMA, "required": ["city"]}, is_strict=True)}
SCRAPS = [
    *(*TOKENS["hermes"][:4], "<|tool_call|>", "<|python_tag|>", *TOKENS["harmony"], NEXT, FINAL, ANALYSIS),
    *("\n</think>\n\n", "<tool_call>\n", "\n</tool_call>", "<function=", "</function>", "<parameter=a>\n"),
    *(
        "\n</parameter>\n",
        "</parameter>\n",
        '{"name": "',
        '{"name": "f", "arguments": ',
        '{"name": "f", "parameters": ',
    ),
    *(
        "\n<function=f>\n",
        "<tool_call>[",
        '\n{"name": "f", "parameters": {"a": ',
        " to=functions.",
        ">\n",
        '":',
        '"}',
        '"]',
        "null",
        "True",
        "```\n",
        "é",
        ", ",
    ),
    *'\n\n""}}]{[ \\`a7',
]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda kind: Model(tmp_path_factory.mktemp(kind[0]), kind[0], has_tokens=kind[1]))


def walks(model, start, rules, count):
    generator, matcher = random.Random(0), model.matcher(start, rules)
    scraps = list(map(model.encode, SCRAPS))
    replies = [model.walk(matcher, generator, scraps) for _ in range(count)]
    whole = [tokens for tokens in replies if tokens is not None]
    assert len(whole) >= count // 3
    return whole


def reasoned(name, text, is_answer):
    """What follows the start of the turn, and what follows the start of the reasoning."""
    if name == "harmony":
        rest = f"Hm{NEXT}{FINAL * is_answer}{text}"
        return ANALYSIS + rest, rest
    return f"<think>\nHm\n</think>\n\n{text}", f"Hm\n</think>\n\n{text}"


@pytest.mark.parametrize("kind", CALLING, ids=str)
@pytest.mark.parametrize("start", [TURN, IN_REASONING, IN_ANSWER], ids=lambda start: start.section)
def test_walks_that_need_a_call_give_only_valid_calls(model_of, kind, start):
    model, names = model_of(kind), set()
    rules = ReplyRules(tools=TOOLS, needs_call=True, allows_parallel_calls=start != IN_REASONING)
    for tokens in walks(model, start, rules, 25):
        _, answer, calls = model.read(start, rules, tokens)
        assert (answer, bool(calls)) == ("", True), model.decode(tokens)
        check_calls(calls, rules, model.decode(tokens))
        names.update(name for name, _ in calls)
    assert len(names) > 5


@pytest.mark.parametrize("has_tokens", [True, False])
def test_walks_through_each_kind_of_parameter(model_of, has_tokens):
    model = model_of(("coder", has_tokens))
    for name, tool in TOOLS.items():
        rules = ReplyRules(tools={name: tool}, needs_call=True, allows_parallel_calls=False)
        for tokens in walks(model, IN_ANSWER, rules, 8):
            [call] = model.read(IN_ANSWER, rules, tokens)[2]
            check_calls([call], rules, model.decode(tokens))


@pytest.mark.parametrize("kind", CALLING, ids=str)
@pytest.mark.parametrize("is_parallel", [True, False])
def test_no_invalid_call_gets_out_of_prose(model_of, kind, is_parallel):
    model, count = model_of(kind), 0
    rules = ReplyRules(tools=TOOLS, allows_parallel_calls=is_parallel)
    for tokens in walks(model, TURN, rules, 30):
        calls = model.read(TURN, rules, tokens)[2]
        check_calls(calls, rules, model.decode(tokens))
        count += len(calls)
    assert count > 3


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_walks_give_exactly_the_answer_or_else_calls(model_of, kind):
    model = model_of(kind)
    for answer, fits in ANSWERS:
        for start, tools in ((TURN, {}), (IN_REASONING, WEATHER if kind in CALLING else {})):
            rules = ReplyRules(answer=answer, tools=tools)
            for tokens in walks(model, start, rules, 8):
                _, text, calls = model.read(start, rules, tokens)
                assert not text if calls else fits(text), model.decode(tokens)
                check_calls(calls, rules, model.decode(tokens))


@pytest.mark.parametrize("kind", CALLING, ids=str)
def test_what_a_model_would_write_is_allowed_and_read_back(model_of, kind):
    model, name = model_of(kind), kind[0]
    for schema, value in VALUES:
        arguments = {"a": value, "b": False}
        rules = ReplyRules(tools={"weather": Tool(one_parameter(schema), is_strict=True)}, needs_call=True)
        replies = reasoned(name, write_call(name, arguments), is_answer=False)
        for start, reply in zip((TURN, IN_REASONING), replies, strict=True):
            assert model.allows(start, rules, reply), reply
            assert json.dumps(model.read(start, rules, reply)) == json.dumps(
                ("Hm", "", [("weather", arguments)])
            )


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_reasoning_is_free_and_the_answer_is_not(model_of, kind):
    model, name = model_of(kind), kind[0]
    rules = ReplyRules(answer=JsonSchema(SCHEMA), tools=WEATHER if kind in CALLING else {})
    thought = "Hm" if name in ("plain", "harmony") else f"`Hm {write_call(name, {'days': 'x'})} <think>"
    for reply, start in zip(
        reasoned(name, json.dumps(OSLO), is_answer=True), (TURN, IN_REASONING), strict=True
    ):
        reply = reply.replace("Hm", thought)
        assert model.allows(start, rules, reply)
        assert model.read(start, rules, reply) == (thought, json.dumps(OSLO), [])
        assert not model.allows(start, rules, reply.replace("3}", '"3"}'))
        assert not model.allows(start, rules, reply[: reply.index(thought) + len(thought)])
    assert not model.allows(IN_ANSWER, rules, reasoned(name, "{}", is_answer=True)[0])


@pytest.mark.parametrize("kind", CALLING, ids=str)
def test_tool_choice(model_of, kind):
    model, name = model_of(kind), kind[0]
    call, other = write_call(name, OSLO), write_call(name, {}, "get_time")
    prose, gap = (FINAL + "Wait.", NEXT) if name == "harmony" else ("Wait.", "\n")
    two = call[:-1] + ", " + call.partition("[")[2] if name == "granite" else call + gap + call
    has_parallel = name not in ("llama", "harmony")
    after_prose = prose.replace("final", "commentary") + gap + call
    for options, allowed in [
        ({}, [prose, call, after_prose, *[two] * has_parallel]),
        ({"allows_parallel_calls": False}, [prose, call, after_prose]),
        ({"needs_call": True}, [call, *[two] * has_parallel]),
        ({"needs_call": True, "allows_parallel_calls": False}, [call]),
    ]:
        rules = ReplyRules(tools=WEATHER, **options)
        for reply in (prose, call, after_prose, two, other, write_call(name, {"days": 3})):
            assert model.allows(TURN, rules, reply) == (reply in allowed), (options, reply)
        for reply in allowed:
            expected = ("", "Wait." * ("Wait" in reply), [("weather", OSLO)] * reply.count("Oslo"))
            assert model.read(TURN, rules, reply) == expected


@pytest.mark.parametrize("kind", [kind for kind in CALLING if kind[0] != "harmony"], ids=str)
def test_a_call_without_its_opener_is_held_to_the_schema_too(model_of, kind):
    model, rules = model_of(kind), ReplyRules(tools=WEATHER)
    good, bad = ("Wait.\n" + write_call(kind[0], value).partition(">")[2].lstrip() for value in (OSLO, {}))
    assert (model.allows(TURN, rules, good), model.allows(TURN, rules, bad)) == (True, False)
    assert model.read(TURN, rules, good) == ("", "Wait.", [("weather", OSLO)])


@pytest.mark.parametrize("kind", [kind for kind in CALLING if kind[0] in ("hermes", "coder")], ids=str)
def test_a_mention_or_an_example_is_no_call(model_of, kind):
    model, rules, call = model_of(kind), ReplyRules(tools=WEATHER), write_call(kind[0], OSLO)
    for text in ("Write `<tool_call>`, or <tool_call> alone.", f"So:\n```\n{call}\n{call}\n```\nSee?"):
        assert model.allows(TURN, rules, text)
        assert model.read(TURN, rules, text) == ("", text, [])
    assert model.read(TURN, rules, f"```\nOpen\n{call}\n{call}") == ("", "```\nOpen", [("weather", OSLO)] * 2)


@pytest.mark.parametrize("kind", CALLING, ids=str)
@pytest.mark.parametrize("is_strict", [True, False])
def test_a_call_streams_and_is_never_closed_for_the_model(model_of, kind, is_strict):
    model, arguments = model_of(kind), {"city": "Oslo " * 20, "days": 3}
    rules = ReplyRules(tools={"weather": Tool(SCHEMA, is_strict)}, needs_call=True)
    tokens, whole = model.encode(write_call(kind[0], arguments)), json.dumps(arguments)
    sizes = set()
    for count in range(0, len(tokens), 3):
        parts = parse(model.format.constrained_parser(TURN, rules), tokens[:count])
        sent = "".join(text for part, text in parts if part == "arguments")
        assert sent != whole or "3" in model.decode(tokens[:count])
        assert whole.startswith(sent) or not sent.endswith("}")
        sizes.add(len(sent))
    assert len(sizes) > 20


def test_a_tool_that_is_not_strict_has_its_types_converted(model_of):
    rules = ReplyRules(tools={"weather": Tool(SCHEMA)}, needs_call=True)
    for kind in CALLING:
        reply = write_call(kind[0], {"days": "3", "more": "x"})
        assert model_of(kind).allows(TURN, rules, reply)
        assert model_of(kind).read(TURN, rules, reply)[2] == [("weather", {"days": 3, "more": "x"})]


def test_a_model_that_does_not_reason_cannot_start_to(codec_of):
    rules = ReplyRules(answer=JsonSchema(SCHEMA))
    for model, reasons in (("qwen3", True), ("coder", False)):
        tag = f"<[{codec_of(model).tokenizer.token_id('<think>')}]>"
        assert (tag in codec_of(model).format.grammar(TURN, rules).rules) == reasons


@pytest.mark.parametrize(
    ("name", "rules", "label"),
    [
        ("hermes", ReplyRules(needs_call=True), "tool_choice"),
        ("plain", ReplyRules(tools=WEATHER), "tools"),
        *(
            (name, ReplyRules(tools={"f": Tool({"type": "array"}, True, "mine")}), "mine")
            for name in ("coder", "llama")
        ),
    ],
)
def test_rules_that_cannot_be_honoured_are_refused(model_of, name, rules, label):
    with pytest.raises(ConstraintError) as refusal:
        model_of((name, True)).format.grammar(TURN, rules)
    assert refusal.value.label == label


def test_only_so_many_parameters_are_taken_apart(model_of):
    schema = {"properties": {f"p{index}": {"type": "string"} for index in range(250)}}
    rules = ReplyRules(tools={f"f{index}": Tool(schema, is_strict=True) for index in range(100)})
    assert len(model_of(("coder", True)).format.grammar(TURN, rules).parts) == 20  # The rest, as JSON.
