"""DeepSeek-V4's prompts and replies, through the three APIs and `LLM.chat`."""

import json

import pytest

import nybble
from agent_clients import AGENTS
from both_ways import HELLO, chat_both_ways
from checkpoints.deepseek_v4 import make_checkpoint
from command_line import succeed
from deepseek_text import ASSISTANT, BEGIN, END, USER, D, write_block, write_deepseek_tokenizer
from reply_formats import SCHEMA, say
from scripted_server import scripted_server
from serving import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES, serve
from text_files import write_json

FUNCTION = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FLAG |= {"additionalProperties": False}
SWITCH = {"name": "switch", "description": "A lamp", "parameters": FLAG}
ON_CPU = ("--device", "cpu", "--load-format", "dummy")
CALLS = [{"city": 'Troms\u00f8 "7"\n' * 9, "days": 3}, {"stops": [1.5, {"a": None}]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny DeepSeek-V4, whose weights are generated."""
    folder = write_deepseek_tokenizer(tmp_path_factory.mktemp("deepseek"))
    changes = {"vocab_size": 288, "max_position_embeddings": 4096, "eos_token_id": None}
    write_json(folder / "config.json", make_checkpoint().config | changes)
    return folder


@pytest.fixture(scope="module")
def scripted(folder):
    with scripted_server(folder) as server:
        yield server


@pytest.fixture(scope="module")
def real(folder):
    parsers = ("--tokenizer-mode", "--tool-call-parser", "--reasoning-parser")
    flags = [word for flag in parsers for word in (flag, "deepseek_v4")]
    with serve(folder, *ON_CPU, *flags, OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture(scope="module")
def llm(folder):
    with nybble.LLM(folder, device="cpu", load_format="dummy") as llm:
        yield llm


@pytest.mark.parametrize("case", [1, 2, 3, 4])
def test_deepseeks_own_prompts(scripted, llm, shared_dir, case):
    files = shared_dir / "configs/deepseek-ai--DeepSeek-V4-Flash/encoding"
    given = json.loads((files / f"test_input_{case}.json").read_bytes())
    expected = scripted.encode((files / f"test_output_{case}.txt").read_bytes().decode())
    fields = given if isinstance(given, dict) else {"messages": given}
    variables = {"thinking": case != 4}
    body = fields | {"chat_template_kwargs": variables, "add_generation_prompt": False}
    assert scripted.json("/tokenize", body)["tokens"] == expected
    scripted.json(CHAT, body)
    assert scripted.engine.prompts[-1] == expected
    # Less its end token, each is also its last message left open.
    reply = llm.chat(**fields, chat_template_kwargs=variables, continue_final_message=True, max_tokens=1)
    assert reply.prompt_token_ids == expected[:-1]


def streamed_reply(agent):
    """The same reply as `ask` gives, from the events of a stream."""
    events = agent.server.stream(agent.path, agent.body(999))
    assert D not in json.dumps(events, ensure_ascii=False)
    if agent.path == RESPONSES:
        deltas = [event["delta"] for event in events if event["type"].endswith("call_arguments.delta")]
        assert "".join(deltas) == "".join(
            item.get("arguments", "") for item in events[-1]["response"]["output"]
        )
        return events[-1]["response"]
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        block = blocks[event["index"]]
        block |= {key: block.get(key, "") + text for key, text in event["delta"].items() if key != "type"}
    for block in (block for block in blocks if "partial_json" in block):
        block["input"] = json.loads(block.pop("partial_json"))
    return {"content": blocks}


@pytest.mark.parametrize("api", AGENTS)
def test_an_agents_next_prompt_is_the_last_with_its_reply(scripted, api):
    agent, so_far = AGENTS[api](scripted, "Help.", FUNCTION), []
    agent.add_user("Go")
    for turn in range(6):
        calls, text = CALLS[: turn % 3], f"Text {turn}.\n" * (turn != 1)
        reply = f"Thought {turn}.\n</think>{text}{write_block(*calls) if calls else ''}"
        scripted.say(reply, sizes=[1, 3])
        is_streamed = turn > 2 and api != "chat"
        answer, made = agent.keep(streamed_reply(agent) if is_streamed else agent.ask(999))
        assert (answer, [arguments for *_, arguments in made]) == (text, calls)
        prompt = scripted.engine.prompts[-1]
        assert prompt[: len(so_far)] == so_far
        so_far = prompt + scripted.encode(reply + END)
        for place, (call_id, *_) in reversed(list(enumerate(made))):
            agent.add_result(call_id, f"R{place}")
        if not made:
            agent.add_user("Go on")
        if turn == 1:
            agent.add_instruction("Hurry.")
    assert "<tool_result>R0</tool_result>\n\n<tool_result>R1</tool_result>" in scripted.last_prompt()


def test_chat_whole_and_streamed(scripted):
    scripted.say("Hm</think>Wait." + write_block(*CALLS))
    calls = [("weather", json.dumps(arguments, ensure_ascii=False)) for arguments in CALLS]
    *reply, usage = chat_both_ways(scripted, tools=TOOLS)
    assert reply == ["Hm", "Wait.", calls, "tool_calls"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 3
    assert chat_both_ways(scripted, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]

    # A message's own tools may be called too.
    messages = [say("developer", "Go", tools=TOOLS)]
    assert chat_both_ways(scripted, messages=messages)[2] == calls
    assert scripted.last_prompt().count("The forecast") == 1
    assert chat_both_ways(scripted, messages=messages, tool_choice="none")[2] == []
    assert scripted.last_prompt() == f"{BEGIN}{USER}Go{ASSISTANT}<think>"


def test_the_switches_of_each_api(scripted, folder):
    def thinks(server, path, **fields):
        server.say("Yes")
        key = "input" if path == RESPONSES else "messages"
        server.json(path, {key: HELLO, **({"max_tokens": 9} if path == MESSAGES else {}), **fields})
        return server.last_prompt().endswith("<think>")

    for path, off in [
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"thinking": {"type": "disabled"}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        *((path, {"chat_template_kwargs": {"thinking": False}}) for path in (CHAT, RESPONSES, MESSAGES)),
    ]:
        assert (thinks(scripted, path), thinks(scripted, path, **off)) == (True, False)
    for path, most in [
        (CHAT, {"reasoning_effort": "max"}),
        (CHAT, {"chat_template_kwargs": {"thinking": True, "reasoning_effort": "max"}}),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}),
        (MESSAGES, {"output_config": {"effort": "max"}}),
    ]:
        assert thinks(scripted, path, **most)
        assert scripted.last_prompt().startswith(f"{BEGIN}Reasoning Effort: Absolute")
    assert scripted.json(COUNT_TOKENS, {"messages": HELLO})["input_tokens"] == 4 + len("Hello")

    # A request's switch overrides the server's, whichever name each has.
    for default, name in (("thinking", "enable_thinking"), ("enable_thinking", "thinking")):
        with scripted_server(folder, variables=json.dumps({default: False})) as server:
            assert not thinks(server, CHAT)
            assert thinks(server, CHAT, chat_template_kwargs={name: True})
            assert thinks(server, CHAT, reasoning_effort="high")
            assert thinks(server, CHAT, thinking={"type": "enabled"})
            assert thinks(server, MESSAGES, thinking={"type": "adaptive"})


def test_refusals(scripted, server):
    for fields, reason in [
        ({"messages": [say("user", "Hi", task="dance")]}, "task must be one of"),
        ({"messages": [say("system", "Hi", tools=[{"function": {}}])]}, "messages[0].tools[0].function.name"),
        ({"chat_template_kwargs": {"thinking": "no"}}, "thinking must be True or False"),
    ]:
        reply = scripted.request(CHAT, {"messages": HELLO, **fields})
        assert reply.status == 400
        assert reason in reply.error()["message"]
    # Another model's template would drop a reminder. The other fields mean nothing to it.
    reply = server.request(CHAT, {"messages": [say("latest_reminder", "Today"), *HELLO]})
    assert (reply.status, reply.error()["param"]) == (400, "role")
    assert server.request(CHAT, {"messages": [say("system", "Hi", task=7, tools="all")]}).status == 200


@pytest.mark.parametrize("api", AGENTS)
def test_a_random_model_makes_the_call_that_is_demanded(real, api):
    agent = AGENTS[api](real, "Help.", SWITCH, temperature=1, seed=1, **real.favouring("</think>/"))
    agent.add_user("Go")
    choice = {"type": "any"} if api == "messages" else "required"
    answer, [(_, name, arguments)] = agent.keep(agent.ask(400, tool_choice=choice))
    assert (answer, name) == ("", "switch")
    assert arguments in ({"on": True}, {"on": False})


def test_a_random_model_answers_in_json_and_is_shown_the_schema(real):
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}}
    body = {"messages": HELLO, "max_tokens": 200, "seed": 1, **as_json, **real.favouring("</think>")}
    message = real.json(CHAT, body)["choices"][0]["message"]
    assert json.loads(message["content"]) in ({"on": True}, {"on": False})
    for variables, is_shown in (({}, True), ({"response_format": None}, False)):
        tokens = real.json("/tokenize", body | {"chat_template_kwargs": variables})["tokens"]
        prompt = real.json("/detokenize", {"tokens": tokens})["prompt"]
        assert (f"schema to reply:\n{json.dumps(FLAG)}{USER}" in prompt) == is_shown


def test_llm_chat(llm, real):
    settings = {"max_tokens": 400, "logit_bias": real.favouring("</think>/")["logit_bias"]}
    tools = [{"type": "function", "function": SWITCH}]
    reply = llm.chat(HELLO, tools=tools, tool_choice="required", **settings)
    [call] = reply.tool_calls
    assert json.loads(call["function"]["arguments"]).keys() == {"on"}
    messages = [*HELLO, reply.message, say("tool", "Done", tool_call_id=call["id"])]
    expected = real.json("/tokenize", {"messages": messages, "tools": tools})["tokens"]
    assert llm.chat(messages, tools=tools, max_tokens=1).prompt_token_ids == expected

    reply = llm.chat(HELLO, structured_outputs={"json": FLAG}, **settings)
    assert json.loads(reply.text.removeprefix("<think></think>")).keys() == {"on"}
    same = {"messages": HELLO, "structured_outputs": {"json": FLAG}}
    assert reply.prompt_token_ids == real.json("/tokenize", same)["tokens"]


def test_run_keeps_a_chat_and_drops_its_reasoning(folder):
    result = succeed("run", folder, *ON_CPU, "--max-tokens", 4, stdin=b"Hi\nAgain\n", OMP_NUM_THREADS="1")
    assert result.stdout.startswith("<think>")
    history = [BEGIN, USER, *"Hi", ASSISTANT, "</think>", END, USER, *"Again", ASSISTANT, "<think>"]
    assert f"Read {len(history)} tokens" in result.stderr
