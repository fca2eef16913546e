import asyncio
import contextlib
import json
import pickle
import sys
import threading
from dataclasses import replace

import pytest

import nybble
from reply_formats import write_format
from text_files import TOOLS_TEMPLATE, write_json

LETTERS = {"logit_bias": dict.fromkeys(range(64, 90), 100), "ignore_eos": True}  # a to z
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def ask(text):
    return [{"role": "user", "content": text}]


def is_idle(llm):
    llm.logits([1])  # The engine takes cancellations before it pauses for this.
    statistics = llm._generator.engine.statistics()
    return statistics["running"] == statistics["waiting"] == 0


def lengthen(folder, positions):
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"max_position_embeddings": positions})
    return folder


@pytest.fixture(scope="module")
def llm(pristine_chat_model):
    with nybble.LLM(pristine_chat_model, device="reference", max_model_len=64) as llm:
        yield llm


@pytest.fixture
def endless(chat_model):
    """Its replies would take minutes."""
    with nybble.LLM(lengthen(chat_model, 50_000), device="cpu", max_num_seqs=2) as llm:
        yield llm


def test_conversations_in_a_batch_are_answered_as_alone_with_their_own_settings(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "two"}]}]
    own = [nybble.SamplingParams(max_tokens=2), None, {"temperature": 2, "seed": 1}]
    assert llm.chat([ask("one"), parts, ask("three")], own, max_tokens=5) == [
        llm.chat(ask("one"), max_tokens=2),
        llm.chat(ask("two"), {"max_tokens": 5}),
        llm.chat(ask("three"), max_tokens=5, temperature=2, seed=1),
    ]


def test_a_stop_string_ends_the_text_whole_and_streamed(llm):
    settings = {"max_tokens": 12, "temperature": 5, "seed": 3, "logprobs": 0, **LETTERS}
    text = llm.generate("Hi", **settings).text
    stop = text[5:8]
    result = llm.generate("Hi", stop=["!", stop], **settings)
    assert (result.text, result.finish_reason, result.stop_reason) == (text[:5], "stop", stop)
    assert len(result.token_ids) == len(result.logprobs) == 8
    parts = list(llm.stream("Hi", stop=stop, **settings))
    assert ("".join(part.text for part in parts), len(parts)) == (text[:5], 8)
    assert llm.generate("Hi", stop=stop, include_stop_str_in_output=True, **settings).text == text[:8]
    assert llm.generate("Hi", stop=text[-2:] + "!", **settings).text == text


def test_a_stop_string_ends_a_request_that_nobody_reads(endless):
    stream = endless.stream_chat(ask("Hi"), stop="a", logit_bias={64: 100})
    endless.generate("Hi", max_tokens=200, ignore_eos=True)
    assert is_idle(endless)
    assert [part.stop_reason for part in stream] == ["a"]


def test_n_outputs_differ_and_repeat_with_a_seed(llm):
    settings = {"max_tokens": 8, "seed": 1, **LETTERS}
    first, second = llm.generate(["a", "b"], [{"n": 3}, {}], **settings)
    assert (len({output.text for output in first.outputs}), second.outputs) == (3, [second])
    assert first == llm.generate("a", n=3, **settings)
    assert first.outputs[0] == llm.generate("a", temperature=1, **settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "x" * 100, "b"], n=2), r"prompts\[1\]: the prompt is too long"),
        (lambda llm: llm.generate([[1], [10**6]]), r"prompts\[1\]: .*1000000"),
        (lambda llm: llm.generate(["a", "b"], [{}, {"top_p": 2}]), r"prompts\[1\]: top_p"),
        (lambda llm: llm.generate(["a", "b"], [{}, 3]), r"prompts\[1\]: sampling_params must be a dict"),
        (lambda llm: llm.chat([ask("a"), [{"role": "user"}]]), r"conversations\[1\]: messages\[0\] has no"),
        (lambda llm: llm.chat([ask("a"), ask([{"type": "image_url"}])]), r"conversations\[1\]: only text"),
    ],
)
def test_an_error_gives_the_prompts_index_and_nothing_runs(llm, call, message):
    with pytest.raises(nybble.PromptError, match=f"^{message}") as caught:
        call(llm)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.index, copy.results) == (1, [])
    assert is_idle(llm)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "b"], top_p=2), "top_p"),
        (lambda llm: llm.generate(["a", "b"], [{}]), "sampling_params has 1 entries for 2"),
        (lambda llm: llm.generate("a", n=0), "n must be from 1 to 128"),
        (lambda llm: llm.stream("a", n=2), "n must be 1"),
        (lambda llm: llm.generate("a", stop=[1]), "each of stop must be a string"),
        (lambda llm: llm.generate("a", stop=["x"] * 65), "stop may have at most 64"),
        (lambda llm: llm.chat(ask("a"), tools=[WEATHER]), "tools is not supported"),
        (lambda llm: llm.chat(ask("a"), tools=[{"function": {}}]), r"tools\[0\].function.name is required"),
        (lambda llm: llm.chat(ask("a"), tool_choice="required"), "tool_choice demands a call"),
    ],
)
def test_a_mistake_in_the_call_blames_no_prompt(llm, call, message):
    with pytest.raises(nybble.Error, match=f"^{message}"):
        call(llm)


def test_a_prompt_that_fails_as_it_runs_does_not_lose_the_others(llm, monkeypatch):
    def fail():
        raise nybble.Error("it broke")

    def job(prompt, sampling, make=llm._generator.job):
        made = make(prompt, sampling)
        parser = type("Broken", (), {"push": lambda *_: fail()})
        return replace(made, new_parser=parser) if prompt.token_ids == [2] else made

    monkeypatch.setattr(llm._generator, "job", job)
    with pytest.raises(nybble.PromptError, match=r"prompts\[1\]: it broke") as caught:
        llm.generate([[1], [2], [3]], max_tokens=4)
    assert caught.value.results == [llm.generate([1], max_tokens=4), None, llm.generate([3], max_tokens=4)]


def test_tools_are_shown_called_and_go_back_into_the_chat(chat_model):
    template = TOOLS_TEMPLATE.replace("m.content", "m | tojson")
    llm = nybble.LLM(lengthen(write_format(chat_model, "hermes", template), 2048), device="cpu")
    named = {"type": "function", "function": {"name": "weather"}}
    settings = {"tools": [WEATHER], "tool_choice": named, "max_tokens": 300}
    replies = llm.chat([ask("Oslo?"), ask("Rain?")], **settings)
    *_, streamed = llm.stream_chat(ask("Oslo?"), **settings)
    for reply in (*replies, streamed):
        [call] = reply.tool_calls
        assert (reply.finish_reason, reply.text, call["function"]["name"]) == ("tool_calls", "", "weather")
        assert json.loads(call["function"]["arguments"])["city"] == "Oslo"
    after = llm.chat([*ask("Oslo?"), replies[0].message], tools=[WEATHER], max_tokens=1)
    prompt = llm._generator.codec.tokenizer.decode(after.prompt_token_ids)
    assert prompt.startswith(json.dumps([WEATHER]))
    assert replies[0].tool_calls[0]["id"] in prompt

    thinks = {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 3, "logit_bias": {64: 100}}
    apart = llm.chat(ask("Hi"), tools=[], **thinks)
    assert (apart.reasoning, apart.text, apart.message["reasoning_content"]) == ("aaa", "", "aaa")


def test_a_list_shows_its_progress_only_at_a_terminal(llm, capsys, monkeypatch):
    llm.generate(["a", "b"], max_tokens=1)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    llm.generate(["a", "b"], max_tokens=1, use_tqdm=False)
    llm.generate("a", max_tokens=1)
    assert capsys.readouterr().err == ""
    llm.generate(["a", "b", "c"], max_tokens=1)
    assert "2/3" in capsys.readouterr().err


def test_close_frees_the_engine_and_ends_what_is_open(endless):
    stream = endless.stream_chat(ask("Hi"), ignore_eos=True)
    next(stream)
    engine = endless._generator.engine
    endless.close()
    references = sys.getrefcount(engine)
    assert references == 2  # The name, and the argument.
    with pytest.raises(nybble.Error, match="shut down"):
        list(stream)
    with pytest.raises(nybble.Error, match="has been closed"):
        endless.generate("Hi")


def test_tasks_get_what_calls_do(llm):
    prompts = [f"prompt {index}" for index in range(40)]
    asynchronous = nybble.AsyncLLM(llm)

    async def work():
        results = await asyncio.gather(*(asynchronous.generate(prompt, max_tokens=2) for prompt in prompts))
        assert results == llm.generate(prompts, max_tokens=2)
        assert await asynchronous.chat([ask("a")], max_tokens=3) == llm.chat([ask("a")], max_tokens=3)
        parts = [part async for part in asynchronous.stream_chat(ask("a"), max_tokens=3)]
        assert parts == list(llm.stream_chat(ask("a"), max_tokens=3))
        with pytest.raises(nybble.PromptError, match=r"prompts\[1\]"):
            await asynchronous.generate(["a", ""])

    asyncio.run(work())


def test_cancelled_tasks_end_their_requests(endless):
    earlier = set(threading.enumerate())

    async def wait_for_requests(count):
        while (now := endless._generator.engine.statistics())["running"] + now["waiting"] != count:
            await asyncio.sleep(0.01)

    async def work():
        async with nybble.AsyncLLM(endless) as llm:
            tasks = [asyncio.create_task(llm.generate("a", max_tokens=40_000, **LETTERS)) for _ in range(100)]
            await asyncio.wait_for(wait_for_requests(100), 60)
            assert len(set(threading.enumerate()) - earlier) <= 32 + 1  # asyncio's most, and the collector.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.wait_for(wait_for_requests(0), 60)  # A thread may still hold a submission.
            async with contextlib.aclosing(llm.stream("a", max_tokens=40_000, **LETTERS)) as stream:
                await anext(stream)
            assert is_idle(endless)
        with pytest.raises(nybble.Error, match="has been closed"):
            await llm.generate("a")

    asyncio.run(work())
