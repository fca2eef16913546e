"""Any marker may be quoted or damaged anywhere, and a reply may arrive in any pieces, at a linear cost."""

import itertools
import json
import random
import re
import time
import timeit

import pytest

from nybble._text.reply import ReplyStart, merge
from reply_formats import ANALYSIS, FINAL, FUNCTIONS, NEXT, TOKENS, prompt_text, read_reply, say, write_call
from reply_readers import BODY, CALLING, CODER, HERMES, LONG, OSLO, Model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: Model(tmp_path_factory.mktemp(name), name) for name in TOKENS}


MARKERS = {
    "hermes": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    "coder": [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=weather>", "</function>"),
        *("<parameter=city>", "<parameter=days>", "</parameter>"),
    ],
    "granite": ["<|tool_call|>", "[", "]"],
    "llama": ["<|python_tag|>"],
    "harmony": list(TOKENS["harmony"]),
    "plain": ["<think>", "</think>"],
}


def whole_reply(name, reasoning="Alpha.", answer="Bravo.", first=None):
    calls = [first or {"city": "Charlie", "days": 41}, {"city": "Delta", "days": 42}]
    if name == "plain":
        return f"<think>\n{reasoning}\n</think>\n\n{answer}", (reasoning, answer, [])
    one, two = (write_call(name, arguments) for arguments in calls)
    reply = f"<think>\n{reasoning}\n</think>\n\n{answer}\n{one}\n{two}"
    if name == "harmony":
        preamble = f"<|channel|>commentary<|message|>{answer}"
        reply = f"{ANALYSIS}{reasoning}{NEXT}{preamble}{NEXT}{one}<|call|><|start|>assistant{two}<|call|>"
    return reply, (reasoning, answer, [("weather", arguments) for arguments in calls])


@pytest.mark.parametrize("name", TOKENS)
def test_any_marker_may_be_quoted_anywhere(models, name):
    sequences = {"harmony": [NEXT + FINAL, FINAL], "coder": ["</parameter></function></tool_call>"]}
    for marker in MARKERS[name] + sequences.get(name, []):
        for text in (
            f"Write {marker} there.",
            f"Write `{marker}`.",
            f'It is "{marker}"',
            f"```\n{marker}\n```",
            f"So:\n~~~\n{marker}\n~~~",
        ):
            # On a line of its own, nothing tells this from a parameter after a missing </parameter>.
            value = text.replace("\n<parameter=days>", "\n<parameter=other>")
            reply, expected = whole_reply(name, text, text, {"city": value, "days": 1})
            assert models[name].read(reply) == expected


@pytest.mark.parametrize("name", CALLING)
def test_an_argument_may_hold_whole_calls(models, name):
    example = write_call(name, OSLO)
    for value in (example, f"{LONG}{example}\n{example}\nThe end."):
        reply, expected = whole_reply(name, first={"city": value, "days": 1})
        assert models[name].read(reply) == expected


@pytest.mark.parametrize("city", ["Charlie", LONG + "Charlie"], ids=["held", "streamed"])
@pytest.mark.parametrize("name", TOKENS)
def test_damaging_any_one_marker_loses_no_text(models, name, city):
    reply, (_, _, calls) = whole_reply(name, first={"city": city, "days": 41})
    words = re.findall(r"Alpha|Bravo|Charlie|Delta|4[12]", reply)
    for match in re.finditer("|".join(map(re.escape, MARKERS[name])), reply):
        marker = match[0]
        for damaged in ("", f"zz{marker}", f"{marker}zz", f" {marker} ", marker * 2, marker[:-1], marker[1:]):
            rest = reply[match.end() :]
            text = reply[: match.start()] + (damaged + rest if damaged else rest.removeprefix("\n"))
            result = models[name].read(text)
            assert all(word in str(result) for word in words), text
            # What the damage is not part of is read as before.
            if calls and match.end() < reply.rindex("Bravo"):
                assert [call for call, _ in result[2]] == ["weather"] * 2, text
            if calls and match.end() < reply.index("41"):
                assert result[2][-1] == calls[-1], text
            is_around = marker in damaged or (not damaged and "=" not in marker)
            if is_around and "zz" not in damaged and damaged.strip() == damaged != marker * 2:
                assert result[2] == calls, text


@pytest.mark.parametrize("name", TOKENS)
def test_any_split_of_any_reply_gives_the_same_result(models, name):
    generator = random.Random(0)
    reply, _ = whole_reply(name, first={"city": LONG[:80], "stops": [{"a": [1.5, None]}, "\\"]})
    scraps = [*MARKERS[name], *'\n "`{}[],\\é', "\n\n", "```", "null", "\\u00e9", NEXT, FINAL, BODY]
    for _ in range(150):
        text = reply
        for _ in range(generator.randrange(5)):
            start = generator.randrange(len(text) + 1)
            end = start + generator.choice([0, 0, 1, 10, 40, 1000])
            text = text[:start] + generator.choice(scraps) + text[end:]
        whole = models[name].parts(text)
        assert models[name].parts(text, lambda: generator.randint(1, 9)) == whole, text
        json.dumps(whole, ensure_ascii=False).encode()


@pytest.mark.parametrize("name", CALLING)
@pytest.mark.parametrize(
    "arguments", [{"city": LONG * 4}, {"stops": [{"name": LONG * 4}]}], ids=["string", "list"]
)
def test_a_long_argument_streams_and_stays_open_if_it_is_cut(models, name, arguments):
    call = write_call(name, arguments)
    cut = call[: call.rindex("long")]
    (_, function), (_, sent) = models[name].parts(cut, ends=False)
    assert function == "weather"
    assert sent.count("line") == 79
    assert models[name].read(cut) == ("", "", [("weather", sent)])
    assert models[name].read(call) == ("", "", [("weather", arguments)])


@pytest.mark.parametrize("name", ["hermes", "harmony"])
@pytest.mark.parametrize("damage", [('END"', "END"), ("END", 'say "END" now')])
def test_a_call_that_breaks_while_streaming_is_not_mended_and_spares_the_next(models, name, damage):
    reply, (_, _, calls) = whole_reply(name, first={"city": LONG + "END"})
    (_, broken), second = models[name].read(reply.replace(*damage))[2]
    assert isinstance(broken, str)
    assert damage[1] in broken
    assert second == calls[1]


def test_a_harmony_marker_that_is_only_spelled_is_text(models):
    model, text = models["harmony"], f"Hm{NEXT}{FINAL}No"
    parser, tokenizer = (
        model.format.parser(ReplyStart(), {}, skip_special_tokens=True),
        model.format.tokenizer,
    )
    tokens = [
        token for piece in (ANALYSIS, *text) for token in tokenizer.encode(piece, add_special_tokens=False)
    ]
    assert merge([part for token in tokens for part in parser.push(token)]) == [("reasoning", text)]


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("hermes", "<think>", " </think>a"),
        ("hermes", "<think>", HERMES),
        ("hermes", "", '{"arguments": '),
        ("hermes", "", "\n"),
        ("coder", "<think>", "<function=weather><parameter=city>"),
        ("coder", CODER[:48], "\n</function>\n</tool_call>"),
        ("coder", CODER[:48], "\n<parameter=x>"),
        ("granite", "", "<|tool_call|>"),
        ("harmony", ANALYSIS, "a<|end|>b"),
        ("harmony", FINAL, f"`a{NEXT}"),
        ("harmony", "", "<|start|>"),
        ("harmony", ANALYSIS, f" a {ANALYSIS}"),
    ],
)
def test_cost_grows_with_the_length_and_not_its_square(models, name, start, piece):
    def seconds(characters):
        """timeit keeps the collector off, whose pauses grow with all that the process holds."""
        text = start + piece * (characters // len(piece)) + "x"
        return timeit.timeit(lambda: models[name].parts(text, lambda: 4), timer=time.thread_time, number=1)

    assert seconds(24_000) < 60 * max(seconds(1500), 0.003)  # The square would be 256 times.


def test_any_two_closers_of_coder_calls_may_be_missing(models):
    reply, expected = whole_reply("coder", first={"days": 41, "city": "Charlie"})
    closers = re.finditer(r"\n</(parameter|function|tool_call)>", reply)
    for first, second in itertools.combinations(closers, 2):
        text = reply[: first.start()] + reply[first.end() : second.start()] + reply[second.end() :]
        assert models["coder"].read(text) == expected, text


@pytest.mark.parametrize("model", ["qwen3", "qwen3.6"])
def test_where_the_template_has_an_empty_line_after_reasoning_a_bare_tag_may_be_quoted(codec_of, model):
    codec, hello = codec_of(model), [say("user", "Hello")]
    prompt = codec.encode_chat(hello, {})
    for thought in ("a</think>b", 'x="</think>"', "It is\n</think>\nor so", "It ends with </think>\n\nOk"):
        reply = f"<think>\n{thought}\n</think>\n\nYes"
        assert read_reply(codec, prompt, reply) == (thought, "Yes", [])
        assert "assistant\nYes<" in prompt_text(codec, [*hello, say("assistant", reply), *hello])
    assert read_reply(codec, prompt, "<think>Hm</think>Yes") == ("Hm", "Yes", [])
    # The usual close, and one before a call, do not wait for the reply's end.
    for rest in ("\n\nYes", "\n" + write_call("hermes", {"city": LONG})[:-40]):
        parser = codec.format.parser(prompt.start, FUNCTIONS, skip_special_tokens=True)
        tokens = codec.encode("<think>\nHm\n</think>" + rest).token_ids
        assert [part for token in tokens for part in parser.push(token)][-1][0] != "reasoning"
