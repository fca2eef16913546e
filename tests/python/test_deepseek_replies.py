"""DeepSeek-V4's replies, free and under a grammar. A free one is read whole, and a byte at a time."""

import itertools
import json
import random
import re
import time

import pytest

import reply_grammars
import reply_readers
from deepseek_text import (
    ADDED,
    CLOSE_BLOCK,
    CLOSE_INVOKE,
    CLOSE_PARAMETER,
    OPEN_BLOCK,
    USER,
    D,
    write_block,
    write_deepseek_tokenizer,
    write_invoke,
    write_parameter,
)
from nybble._constraints.kinds import ConstraintError, JsonSchema, Regex
from nybble._text.reply import ReplyStart
from nybble._text.rules import ReplyRules, Tool
from reply_formats import FUNCTIONS, SCHEMA, parse, sections
from reply_readers import LONG, OSLO, WEATHER
from reply_schemas import ANSWERS, TOOLS, VALUES, check_calls, one_parameter

IN_REASONING, IN_ANSWER = ReplyStart("reasoning"), ReplyStart("answer")
BLOCK, INVOKE = write_block(OSLO), write_invoke(OSLO)
DAYS = write_parameter("days", "3", is_string=False)
STRICT = {"weather": Tool({**SCHEMA, "required": ["city"]}, is_strict=True)}


class FreeModel(reply_readers.Model):
    start = IN_REASONING

    def __init__(self, folder, markers):
        self._open(folder, markers)


class ConstrainedModel(reply_grammars.Model):
    crossing = (b"\n\n", b">\n", b'">\n', b'">', b'"</', b"}</", b".</", b"</", b".\n\n", b'">{"', b'"><')

    def __init__(self, folder):
        self._open(folder, ADDED[-1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_tokenizer(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module", params=["token", "spelled"])
def free(request, folder):
    """Where the marker is spelled, it too is cut at every byte."""
    return FreeModel(folder, ["<think>", "</think>", *[D] * (request.param == "token")])


@pytest.fixture(scope="module")
def model(folder):
    return ConstrainedModel(folder)


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer", "calls"),
    [
        ("Hm</think>Yes", "Hm", "Yes", []),
        ("</think>Yes", "", "Yes", []),
        ("\nHm\n</think>\n\nYes\n", "\nHm\n", "\n\nYes\n", []),
        (f"Hm</think>{BLOCK}", "Hm", "", [WEATHER]),
        (f"Hm</think>Wait.\n{write_block(OSLO, OSLO)}", "Hm", "Wait.\n", [WEATHER] * 2),
        (f"Hm</think>{BLOCK}\nDone", "Hm", "Done", [WEATHER]),
        (f"Hm{BLOCK}", "Hm", "", [WEATHER]),
        (f"Hm{BLOCK}\nNo.</think>Yes", f"Hm{BLOCK}\nNo.", "Yes", []),
        (f"</think>{write_block({}, {}, name='other')}", "", "", [("other", {})] * 2),
        (f"</think>Use `{OPEN_BLOCK}`, or {D} alone.", "", f"Use `{OPEN_BLOCK}`, or {D} alone.", []),
        (f"</think>```{BLOCK}\n```\nSee?", "", f"```{BLOCK}\n```\nSee?", []),
        (f'</think><{D}invoke name="weather">\nis a tag', "", f'<{D}invoke name="weather">\nis a tag', []),
        (f"</think>{write_invoke({}, 'other')}", "", write_invoke({}, "other"), []),
    ],
    ids=range(13),
)
def test_sections(free, reply, reasoning, answer, calls):
    assert free.read(reply) == (reasoning, answer, calls)


def test_without_tools_a_call_is_text(free):
    assert free.read(f"Hm</think>{BLOCK}", functions={}) == ("Hm", BLOCK, [])


@pytest.mark.parametrize(
    ("key", "text", "is_string", "value"),
    [
        *(("any", text, True, text) for text in ("7", "null", '["a"]', "", '\n "é" \\ <b> </\n', LONG)),
        *(("any", json.dumps(value), False, value) for value in (7, None, True, "7", [1, {"a": "<"}])),
        ("any", json.dumps([LONG] * 4), False, [LONG] * 4),
        ("any", "True", False, True),
        ("any", "no JSON", False, "no JSON"),
        # The schema has the last word.
        ("days", "3", True, 3),
        ("stops", '["a"]', True, ["a"]),
        ("city", "3.10", False, "3.10"),
        ("city", LONG, False, LONG),
    ],
    ids=range(18),
)
def test_types(free, key, text, is_string, value):
    calls = free.read("</think>" + write_block(write_parameter(key, text, is_string)))[2]
    assert json.dumps(calls) == json.dumps([("weather", {key: value})])


@pytest.mark.parametrize(
    "damaged",
    [
        INVOKE,
        f"{INVOKE}\n{CLOSE_BLOCK}",
        f"{OPEN_BLOCK}\n{INVOKE}",
        BLOCK[:-4],
        BLOCK.replace("\n", ""),
        BLOCK.replace("\n<", "\n  <").lstrip(),
        BLOCK.replace("tool_calls", "function_calls"),
        BLOCK.replace("tool_calls", "toolcalls", 1),
        BLOCK.replace(CLOSE_INVOKE, ""),
        BLOCK.replace(CLOSE_PARAMETER, ""),
        BLOCK.replace(CLOSE_PARAMETER, CLOSE_PARAMETER[:-1]),
        BLOCK.replace(CLOSE_PARAMETER, "</parameter>"),
        BLOCK.replace(CLOSE_PARAMETER, f"</{D}>"),
        BLOCK.replace(CLOSE_PARAMETER, CLOSE_INVOKE),
        BLOCK.replace(CLOSE_INVOKE, f"</{D}inv>"),
        re.sub(' string="\\w+"', "", BLOCK),
        re.sub('(name="\\w+") (string="\\w+")', r"\2 \1", BLOCK),
        BLOCK.replace('"', "'"),
        BLOCK.replace('"', ""),
        write_block(json.dumps(OSLO)),
    ],
    ids=range(20),
)
def test_a_damaged_call_is_still_read(free, damaged):
    assert free.read(f"Hm</think>{damaged}") == ("Hm", "", [WEATHER])


def test_calls_without_arguments(free):
    for invoke in (f'<{D}invoke name="get_time"/>', f'<{D}invoke name="get_time">\n{CLOSE_INVOKE}'):
        reply = f"</think>{OPEN_BLOCK}\n{invoke}\n{INVOKE}\n{CLOSE_BLOCK}"
        assert free.read(reply) == ("", "", [("get_time", {}), WEATHER])


def test_a_broken_call_spares_the_next(free):
    broken = f'\n\n{OPEN_BLOCK}\n<{D}invoke name="wea'
    assert free.read(f"</think>{broken}\n{INVOKE}\n{CLOSE_BLOCK}") == ("", broken, [WEATHER])
    streamed = f"{write_parameter('city', LONG)}\n{'Words. ' * 9}"
    _, answer, [(_, arguments), second] = free.read("</think>" + write_block(streamed, OSLO))
    assert (answer, second) == ("", WEATHER)
    assert arguments.startswith(json.dumps({"city": LONG}, ensure_ascii=False)[:-1] + "\n" + "Words. " * 8)


def test_a_marker_in_a_value_is_data(free):
    texts = [f"a {marker} b" for marker in (CLOSE_PARAMETER, CLOSE_INVOKE, OPEN_BLOCK, "</think>", D)]
    for text in (*texts, f"Like this:{BLOCK}\nSee?", "<parameter>\nx\n</parameter>"):
        arguments = {"city": text, "stops": [text], "days": 3}
        assert free.read("</think>" + write_block(arguments)) == ("", "", [("weather", arguments)])


def test_in_a_call_of_tokens_no_spelling_ends_a_value(model):
    text = f"{CLOSE_PARAMETER}\n{DAYS}\n{CLOSE_INVOKE}\n{CLOSE_BLOCK}"
    before, _, after = write_block({"city": "?"}).partition("?")
    tokens = [*model.encode(before), *model(text.encode()), *model.encode(after)]
    expected = ("", "", [("weather", {"city": text})])
    assert (
        sections(parse(model.format.parser(IN_ANSWER, FUNCTIONS, skip_special_tokens=True), tokens))
        == expected
    )
    rules = ReplyRules(tools=STRICT)
    assert model.matcher(IN_ANSWER, rules).try_consume_tokens(tokens) == len(tokens)
    assert model.read(IN_ANSWER, rules, tokens) == expected


def test_a_reply_cut_anywhere_loses_nothing_and_leaks_no_tag(free):
    arguments = {"city": "Oslo " * 14, "days": 3, "stops": ["a"]}
    block, whole = write_block(arguments), json.dumps(arguments)
    sizes = set()
    for cut in itertools.accumulate(re.findall(f"(?s){D}|.", block)):
        # Until the reply ends, nothing of a tag has been sent.
        parts = free.parts("</think>" + cut, ends=False)
        assert "answer" not in dict(parts)
        assert whole.startswith(dict(parts).get("arguments", ""))
        ended = dict(free.parts("</think>" + cut))
        if "call" not in ended:
            assert ended.get("answer", "") == cut
            continue
        sent = ended["arguments"]
        assert "answer" not in ended
        assert whole.startswith(sent), cut
        assert sent.count("Oslo") == cut.count("Oslo")
        assert (sent == whole) == (f"\n</{D}" in cut)
        sizes.add(len(sent))
    assert len(sizes) > 20


def test_random_damage_reads_the_same_in_any_pieces_and_loses_no_word(free):
    generator = random.Random(0)
    block = write_block({"city": "Charlie", "any": ["Delta"]}, {"city": "Echo" + "." * 70, "any": "Golf"})
    pieces = re.split("(?=<)|(?<=>)", f"Alpha</think>Bravo{block}")
    for _ in range(150):
        damaged = list(pieces)
        for _ in range(generator.randint(1, 3)):
            place = generator.randrange(len(damaged))
            piece = damaged[place]
            damaged[place] = generator.choice(
                ["", piece[: len(piece) // 2], piece + generator.choice(pieces)]
            )
        reply = "".join(damaged)
        parts = free.parts(reply)
        assert parts == free.parts(reply, lambda: generator.randint(1, 4)), reply
        text = "".join(text for _, text in parts)
        text.encode()  # No sign is left in it.
        words = ("Alpha", "Bravo", "Charlie", "Delta", "Echo", "Golf")
        assert [word for word in words if word in reply and word not in text] == [], reply


@pytest.mark.parametrize("scrap", [OPEN_BLOCK, f'\n<{D}invoke name="weather">\n', CLOSE_PARAMETER, "<"])
def test_false_starts_take_linear_time(free, scrap):
    start = time.process_time()
    for opening in ("", BLOCK.partition("Oslo")[0]):
        assert free.parts(opening + scrap * (8000 // len(scrap)))
    assert time.process_time() - start < 10


SCRAPS = [
    *(
        "</think>",
        "\n\n<",
        "<",
        "</",
        D,
        D,
        "tool_calls>\n",
        'invoke name="',
        'parameter name="',
        "invoke>\n",
    ),
    *("parameter>\n", '" string="true">', '" string="false">', f"</{D}", f"<{D}", '">\n', '":', '"}', '"]'),
    *("null", "é", ", ", USER, *'\n""}}]{[ \\`a7'),
]


def walks(model, start, rules, count):
    generator, matcher, scraps = (
        random.Random(0),
        model.matcher(start, rules),
        list(map(model.encode, SCRAPS)),
    )
    replies = [model.walk(matcher, generator, scraps) for _ in range(count)]
    whole = [tokens for tokens in replies if tokens is not None]
    assert len(whole) >= count // 3
    return whole


def test_walks_give_only_valid_calls(model):
    for name, tool in TOOLS.items():
        rules = ReplyRules(tools={name: tool}, needs_call=True, allows_parallel_calls=False)
        for tokens in walks(model, IN_REASONING, rules, 4):
            _, answer, calls = model.read(IN_REASONING, rules, tokens)
            assert (answer, len(calls)) == ("", 1), model.decode(tokens)
            check_calls(calls, rules, model.decode(tokens))
    rules, count = ReplyRules(tools=TOOLS), 0
    for tokens in walks(model, IN_ANSWER, rules, 30):
        _, answer, calls = model.read(IN_ANSWER, rules, tokens)
        assert D not in answer
        check_calls(calls, rules, model.decode(tokens))
        count += len(calls)
    assert count > 3


def test_walks_give_exactly_the_answer_or_else_calls(model):
    for answer, fits in ANSWERS:
        for start, tools in ((IN_ANSWER, {}), (IN_REASONING, STRICT)):
            rules = ReplyRules(answer=answer, tools=tools)
            for tokens in walks(model, start, rules, 8):
                _, text, calls = model.read(start, rules, tokens)
                assert not text if calls else fits(text), model.decode(tokens)
                check_calls(calls, rules, model.decode(tokens))


def test_what_the_model_would_write_is_allowed_and_read_back(model):
    either = {"type": ["string", "integer", "null"]}
    for schema, value in [*VALUES, *((either, value) for value in ("7", 7, "null", None, "</a></"))]:
        arguments = {"a": value, "b": False}
        reply = "Hm\n</think>" + write_block(arguments)
        for is_strict in (True, False):
            rules = ReplyRules(tools={"weather": Tool(one_parameter(schema), is_strict)}, needs_call=True)
            assert model.allows(IN_REASONING, rules, reply), reply
            expected = ("Hm\n", "", [("weather", arguments)])
            assert json.dumps(model.read(IN_REASONING, rules, reply)) == json.dumps(expected)
    for tool in (Tool({}), Tool({}, is_strict=True), Tool(SCHEMA, is_strict=True)):
        rules = ReplyRules(tools={"weather": tool}, needs_call=True)
        for reply in (write_block({}), write_block({}).replace(">\n\n", ">\n")):
            assert model.allows(IN_ANSWER, rules, reply)
            assert model.read(IN_ANSWER, rules, reply) == ("", "", [("weather", {})])


def test_tool_choice(model):
    prose, two, after_prose = "1 < 2", write_block(OSLO, OSLO), "1 < 2" + BLOCK
    wrong = [write_block(OSLO, name="other"), write_block({"days": 3}), write_block({"city": 1}), INVOKE]
    for options, allowed in [
        ({}, [prose, BLOCK, after_prose, two]),
        ({"allows_parallel_calls": False}, [prose, BLOCK, after_prose]),
        ({"needs_call": True}, [BLOCK, two]),
        ({"needs_call": True, "allows_parallel_calls": False}, [BLOCK]),
    ]:
        rules = ReplyRules(tools=STRICT, **options)
        for reply in (prose, BLOCK, after_prose, two, BLOCK + "More", USER, *wrong):
            assert model.allows(IN_ANSWER, rules, reply) == (reply in allowed), (options, reply)
        for reply in allowed:
            expected = ("", prose * (prose in reply), [WEATHER] * reply.count("Oslo"))
            assert model.read(IN_ANSWER, rules, reply) == expected


def test_reasoning_is_free_and_json_follows_it_at_once(model):
    rules, answer = ReplyRules(answer=JsonSchema(SCHEMA), tools=STRICT), json.dumps(OSLO)
    thought = f"`Hm{write_block({'days': 'x'})}<think>\n"
    assert model.allows(IN_REASONING, rules, f"{thought}</think>{answer}")
    assert model.read(IN_REASONING, rules, f"{thought}</think>{answer}") == (thought, answer, [])
    for reply in (thought, answer, "</think>Yes", f"{USER}</think>{answer}"):
        assert not model.allows(IN_REASONING, rules, reply)
    matcher = model.matcher(IN_REASONING, ReplyRules(reasoning_budget=5))
    assert [model.matches(matcher, "a" * count + "</think>Yes") for count in (5, 6)] == [True, False]


def test_a_custom_tools_input_is_bare_and_held_to_its_pattern(model):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    rules = ReplyRules(tools={"weather": Tool(schema, True, patterns={"input": Regex("^(?s:.*)!$")})})
    good = {"input": '<a>!</a>\n"!'}
    assert model.allows(IN_ANSWER, rules, write_block(good))
    assert model.read(IN_ANSWER, rules, write_block(good))[2] == [("weather", good)]
    assert not model.allows(IN_ANSWER, rules, write_block({"input": "a!</a>"}))


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_constrained_call_streams_and_is_never_closed_for_the_model(model, is_strict):
    arguments = {"city": "Oslo " * 20, "days": 3}
    rules = ReplyRules(tools={"weather": Tool(SCHEMA, is_strict)}, needs_call=True)
    tokens, sizes = model.encode(write_block(arguments)), set()
    for count in range(len(tokens) + 1):
        parts = parse(model.format.constrained_parser(IN_ANSWER, rules), tokens[:count])
        sent = "".join(text for kind, text in parts if kind == "arguments")
        assert "answer" not in dict(parts)
        assert json.dumps(arguments).startswith(sent.rstrip("</"))  # Until the token, these may be data.
        assert sent.endswith("}") == ("\n</" in model.decode(tokens[:count]))
        sizes.add(len(sent))
    assert len(sizes) > 20


def test_a_name_with_a_line_break_is_refused(model):
    with pytest.raises(ConstraintError, match="mine has a line break"):
        model.format.grammar(IN_ANSWER, ReplyRules(tools={"a\nb": Tool({}, label="mine")}))
