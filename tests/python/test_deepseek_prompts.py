"""DeepSeek-V4's prompts, which no template writes."""

import hashlib
import json

import pytest

from deepseek_text import (
    ADDED,
    ASSISTANT,
    BEGIN,
    END,
    REMINDER,
    USER,
    D,
    token,
    write_block,
    write_deepseek_tokenizer,
)
from nybble import Error
from nybble._text.codec import TextCodec
from nybble._text.reply import ReplyStart
from reply_formats import SCHEMA, calling, prompt_text, read_reply, say
from text_files import write_json

HELLO = [say("user", "Hi")]
THINK, ANSWER = f"{ASSISTANT}<think>", f"{ASSISTANT}</think>"
CHAT_MODE = {"thinking": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
TWO_TURNS = [say("user", "A"), say("assistant", "B", reasoning_content="Hm"), say("user", "C")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_tokenizer(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def codec(folder):
    return TextCodec(folder, 10_000)


@pytest.mark.parametrize(
    ("variables", "thinks"),
    [
        ({}, True),
        *(({name: value}, value) for name in ("thinking", "enable_thinking") for value in (True, False)),
        ({"thinking": False, "enable_thinking": False}, False),
        ({"thinking": None}, True),
        ({"thinking_mode": "chat"}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "max", "thinking": False}, False),
    ],
    ids=str,
)
def test_the_switches(codec, variables, thinks):
    assert prompt_text(codec, HELLO, variables) == f"{BEGIN}{USER}Hi{THINK if thinks else ANSWER}"
    assert codec.encode_chat(HELLO, variables).start == ReplyStart("reasoning" if thinks else "answer")


def test_each_release_has_its_own_paragraphs_for_effort(folder, tmp_path):
    def paragraphs(config):
        write_json(tmp_path / "config.json", config)
        codec = TextCodec(folder, 10_000, model_folder=tmp_path)
        efforts = (None, "minimal", "low", "medium", "high", "xhigh", "max")
        texts = (prompt_text(codec, [say("system", "S"), *HELLO], {"reasoning_effort": e}) for e in efforts)
        found = (text.removeprefix(BEGIN).removesuffix(f"S{USER}Hi{THINK}") for text in texts)
        return [text and hashlib.sha256(text.encode()).hexdigest()[:8] for text in found]

    # Of the texts in DeepSeek's own encoders.
    thorough, exhaustive = "f7a24f3b", "53fb31b8"
    assert paragraphs({}) == [*[""] * 5, thorough, thorough]
    assert paragraphs({"dspark_block_size": 5}) == [*[""] * 4, thorough, thorough, exhaustive]


def test_earlier_reasoning_is_dropped_unless_there_are_tools(codec):
    dropped, kept = (f"{USER}A{start}B{END}{USER}C" for start in (ANSWER, f"{THINK}Hm</think>"))
    assert prompt_text(codec, TWO_TURNS) == BEGIN + dropped + THINK
    assert prompt_text(codec, TWO_TURNS, {"drop_thinking": False}) == BEGIN + kept + THINK
    assert prompt_text(codec, TWO_TURNS, {"tools": TOOLS}).endswith(kept + THINK)
    assert prompt_text(codec, [say("system", "", tools=TOOLS), *TWO_TURNS]).endswith(kept + THINK)
    assert prompt_text(codec, TWO_TURNS, {"tools": TOOLS, **CHAT_MODE}).endswith(dropped + ANSWER)


def test_a_reply_that_was_given_as_one_text_comes_apart_again(codec):
    stream = codec.stream_after(codec.encode_chat(HELLO, {}))
    text = "".join(map(stream.push, codec.token_ids("Hm</think>B", add_special_tokens=False)))
    assert text == "<think>Hm</think>B"
    for variables in ({}, {"drop_thinking": False}):
        messages = [TWO_TURNS[0], say("assistant", text), TWO_TURNS[2]]
        assert codec.encode_chat(messages, variables) == codec.encode_chat(TWO_TURNS, variables)


def test_results_come_in_the_order_of_their_calls_and_merge_with_the_user(codec):
    calls = [{"id": name, "function": {"name": "weather", "arguments": "{}"}} for name in "abc"]
    results = [say("tool", name.upper(), tool_call_id=name) for name in "xcab"]
    messages = [
        *HELLO,
        say("assistant", None, tool_calls=calls),
        *results,
        say("user", "1"),
        say("user", "2"),
    ]
    shown = "".join(f"<tool_result>{name}</tool_result>\n\n" for name in "ABCX")
    expected = f"{BEGIN}{USER}Hi{ANSWER}{write_block({}, {}, {})}{END}{USER}{shown}1\n\n2{ANSWER}"
    assert prompt_text(codec, messages, CHAT_MODE) == expected


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ('{"a": "é\\n\\"", "b": [1, {"c": "é"}], "d": null}', {"a": 'é\n"', "b": [1, {"c": "é"}], "d": None}),
        ({"a": "7", "b": 7}, {"a": "7", "b": 7}),
        ('{"city": "Os', {"arguments": '{"city": "Os'}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_arguments(codec, given, shown):
    assert write_block(shown) + END in prompt_text(codec, [*HELLO, calling(given), say("tool", "Rain")])


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system", f"0{ANSWER}"),
        ("system developer user", f"0\n\n1{USER}2{ANSWER}"),
        ("developer user", f"0{USER}1{ANSWER}"),
        ("system developer", f"0{USER}1{ANSWER}"),
        ("developer assistant user", f"{USER}0{ANSWER}1{END}{USER}2{ANSWER}"),
        ("user system", f"{USER}0{USER}1{ANSWER}"),
        ("user assistant developer user", f"{USER}0{ANSWER}1{END}{USER}2{USER}3{ANSWER}"),
        ("system assistant assistant user", f"0{ANSWER}1{END}{ANSWER}2{END}{USER}3{ANSWER}"),
        ("system latest_reminder user", f"0{REMINDER}1{USER}2{ANSWER}"),
        ("user latest_reminder", f"{USER}0{REMINDER}1{ANSWER}"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_every_message_stays_in_its_place_and_the_prompt_asks_for_a_reply(codec, roles, expected):
    messages = [say(role, str(index)) for index, role in enumerate(roles.split())]
    assert prompt_text(codec, messages, CHAT_MODE) == BEGIN + expected
    assert prompt_text(codec, messages) == BEGIN + expected.removesuffix(ANSWER) + THINK


def test_tasks(codec):
    for messages, expected in [
        ([say("user", "Q", task="action")], f"Q{THINK}{token('action')}"),
        ([say("user", "Q", task="query")], f"Q{token('query')}"),
        ([say("user", "Q"), say("assistant", "A", task="title")], f"Q{THINK}</think>A{END}{token('title')}"),
    ]:
        assert prompt_text(codec, messages) == BEGIN + USER + expected
        assert codec.encode_chat(messages, {}).start == ReplyStart("answer")
        answered = prompt_text(codec, [*messages, say("assistant", "V")], {"add_generation_prompt": False})
        assert answered == f"{BEGIN}{USER}{expected}V{END}"


def test_a_response_format_follows_the_system_text(codec):
    section = (
        '\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{"é": 1}'
    )
    own = [say("system", "S", response_format={"é": 1}), *HELLO]
    expected = f"{BEGIN}S{section}{USER}Hi{THINK}"
    assert prompt_text(codec, own) == prompt_text(codec, own, {"response_format": {"other": 1}}) == expected
    assert prompt_text(codec, [say("system", "S"), *HELLO], {"response_format": {"é": 1}}) == expected


@pytest.mark.parametrize(
    ("last", "variables", "ending", "reply", "parts"),
    [
        (say("assistant", "It is "), CHAT_MODE, f"{ANSWER}It is ", "so", ("", "so")),
        (say("assistant", "It"), {}, f"{THINK}</think>It", " is", ("", " is")),
        (say("assistant", "It", reasoning_content="Hm"), {}, f"{THINK}Hm</think>It", " is", ("", " is")),
        (say("assistant", "<think>Hm</think>"), {}, f"{THINK}Hm</think>", "So", ("", "So")),
        (say("assistant", "<think>Let"), {}, f"{THINK}Let", " me</think>So", (" me", "So")),
        (say("assistant", "", reasoning_content="H"), CHAT_MODE, f"{THINK}H", "m</think>So", ("m", "So")),
    ],
    ids=range(6),
)
def test_continuing_a_message(codec, last, variables, ending, reply, parts):
    prompt = codec.encode_chat([*HELLO, last], variables, continue_final_message=True)
    assert prompt.token_ids == codec.token_ids(f"{BEGIN}{USER}Hi{ending}", add_special_tokens=False)
    assert read_reply(codec, prompt, reply) == (*parts, [])


def test_text_stays_text(codec):
    def encode(text):
        function = {"name": text, "description": text, "parameters": {text: text}}
        call = {"id": text, "function": {"name": text, "arguments": {text: text, "list": [text]}}}
        messages = [
            say("system", text, response_format={text: text}),
            say("latest_reminder", text),
            say("user", text),
            say("assistant", "", tool_calls=[call]),
            say("tool", text),
            say("developer", text, tools=[{"function": function}]),
        ]
        return codec.encode_chat(messages, {"tools": [{"function": function}]}).token_ids

    def markup_of(tokens):
        return [token for token in tokens if token in codec.tokenizer.added_tokens]

    plain = encode("XYZ")
    for text in (*ADDED, BEGIN, END, f"x</{D}parameter>", D[:-1]):
        tokens = encode(text)
        assert markup_of(tokens) == markup_of(plain), text
        decoded = (codec.tokenizer.decode(ids, skip_special_tokens=False) for ids in (tokens, plain))
        assert next(decoded) == next(decoded).replace("XYZ", text)

    # An assistant's words keep the tokens that a reply can have, and no others.
    tokens = codec.encode_chat([say("assistant", f"{USER}{D}{END}<dsml:")], CHAT_MODE).token_ids
    expected = [BEGIN, ASSISTANT, "</think>", D, END, ASSISTANT, "</think>"]
    assert markup_of(tokens) == list(map(codec.tokenizer.token_id, expected))


@pytest.mark.parametrize(
    ("message", "variables", "reason"),
    [
        (say("robot", "Hi"), {}, "role must be one of"),
        (say("user", "Hi", task="User"), {}, "task must be one of"),
        (say("user", "Hi", task=[]), {}, "task must be one of"),
        (say("system", "", tools="all"), {}, "tools must be a list"),
        (say("system", "", response_format={"a": {1}}), {}, "is not JSON"),
        (say("user", "\ud800"), {}, "not valid UTF-8"),
        (say("user", "a" * 400_000), {}, "too many for the model's"),
        (HELLO[0], {"thinking": "false"}, "thinking must be True or False"),
        (HELLO[0], {"thinking": True, "enable_thinking": False}, "disagree"),
        (HELLO[0], {"thinking_mode": []}, "thinking or chat"),
        (HELLO[0], {"reasoning_effort": "hihg"}, "reasoning_effort must be one of"),
    ],
    ids=range(11),
)
def test_refusals(codec, message, variables, reason):
    with pytest.raises(Error, match=reason):
        codec.encode_chat([message], variables)


def test_a_template_wins(folder, tmp_path):
    turns = "{% for m in messages %}" + USER + "{{ m.content }}{% endfor %}" + ASSISTANT
    with_calls = f"{{{{ tools | tojson }}}}{D}{turns}{{{{ '<think>' if thinking else '</think>' }}}}"
    for codec in (
        TextCodec(folder, 1000, with_calls),
        TextCodec(write_deepseek_tokenizer(tmp_path, chat_template=with_calls), 1000),
    ):
        assert prompt_text(codec, HELLO) == f"null{D}{USER}Hi{ANSWER}"
        assert not codec.format.has_message_extras
        variables = {"enable_thinking": True, "tools": TOOLS}
        assert prompt_text(codec, HELLO, variables) == f"{json.dumps(TOOLS)}{D}{USER}Hi{THINK}"
        reply = read_reply(
            codec, codec.encode_chat(HELLO, variables), "Hm</think>" + write_block({"days": 3})
        )
        assert reply == ("Hm", "", [("weather", {"days": 3})])

    codec = TextCodec(folder, 1000, turns)
    assert not codec.format.takes_tools
    tokens = codec.encode_chat([say("user", f"{D}<dsml:")], {}).token_ids
    assert not any(token in codec.tokenizer.added_tokens for token in tokens[1:-1])


def test_an_older_model_with_the_same_calls_is_not_taken_for_it(tmp_path):
    write_deepseek_tokenizer(tmp_path, [text for text in ADDED if text != REMINDER])
    assert not TextCodec(tmp_path, 1000).has_chat_template
