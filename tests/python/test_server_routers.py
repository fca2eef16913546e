"""vllm-router and sglang-router over two replicas, set up as docs/deploying.md says."""

import json
import re
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from reply_formats import SCHEMA, say, write_call, write_format
from routers import COMMANDS, router, skip_unless_installed
from scripted_server import showing_server
from serving import CHAT, RESPONSES, Client, Reply, serve, wait_until
from text_files import TOOLS_TEMPLATE, write_json

MANUAL = (Path(__file__).parents[2] / "docs/deploying.md").read_text("utf-8")
OPTIONS = ["--api-key", "secret", *re.search(r"^  (--health-check-.*)", MANUAL, re.MULTILINE)[1].split()]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
LONG_REPLY_TOKENS = 1000


class ClientWithKey(Client):
    def send(self, path, body=None, headers=None, method=None):
        return super().send(path, body, {"Authorization": "Bearer secret"}, method)


@pytest.fixture(params=COMMANDS)
def name(request):
    skip_unless_installed(request.param)
    return request.param


def chat(messages, tokens=4, **fields):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, **streaming, **fields}


def usage_of(client, body):
    return client.stream(CHAT, body)[-1]["usage"]


@pytest.fixture
def cpu_servers(name, chat_model):
    write_format(chat_model, "hermes", TOOLS_TEMPLATE)
    config = json.loads((chat_model / "config.json").read_text())
    write_json(chat_model / "config.json", config | {"max_position_embeddings": 2048})
    flags = ["--device", "cpu", "--served-model-name", "tiny", "--api-key", "secret"]
    with ExitStack() as stack:
        yield [stack.enter_context(serve(chat_model, *flags, OMP_NUM_THREADS="1")) for _ in range(2)]


def test_chats_spread_keep_their_prefix_and_outlive_a_replica(name, cpu_servers):
    replicas = [ClientWithKey(server.url) for server in cpu_servers]

    def prompt_tokens():
        return [replica.metric("vllm:prompt_tokens_total") for replica in replicas]

    with router(name, cpu_servers, *OPTIONS) as address, ExitStack() as stack:
        client = ClientWithKey(address.url)
        assert [model["id"] for model in client.json("/v1/models")["data"]] == ["tiny"]

        def begin_long_stream(messages):
            connection = client.send(CHAT, chat(messages, LONG_REPLY_TOKENS, tools=TOOLS))
            response = stack.enter_context(closing(connection)).getresponse()
            assert response.readline().startswith(b"data: ")
            return response

        def finish(response):
            events = Reply(response.status, response.headers, response.read()).events()
            assert events[-1]["usage"]["completion_tokens"] == LONG_REPLY_TOKENS

        # While one replica is busy, a chat with another beginning goes to the other.
        chats = [[say("user", letter * 700)] for letter in "ab"]
        for response in [begin_long_stream(messages) for messages in chats]:
            finish(response)
        assert all(tokens > 700 for tokens in prompt_tokens())

        # With tools, which vllm-router can tokenise only through /render.
        for messages in chats:
            messages += [say("assistant", "Well"), say("user", "And?")]
            assert (
                usage_of(client, chat(messages, tools=TOOLS))["prompt_tokens_details"]["cached_tokens"] > 700
            )

        before = prompt_tokens()
        draining = begin_long_stream(chats[0])
        [stopped] = [s for s, old, new in zip(cpu_servers, before, prompt_tokens(), strict=True) if new > old]
        stopped.process.terminate()
        for messages in chats * 2:  # The first would go to the stopped replica, which has its prefix.
            assert usage_of(client, chat(messages, tools=TOOLS))["completion_tokens"] == 4
        finish(draining)
        assert stopped.process.wait() == 0
        wait_until(lambda: "Finishing the open requests" in "".join(stopped.log))
        assert usage_of(client, chat(chats[0], tools=TOOLS))["completion_tokens"] == 4


def test_reasoning_calls_and_errors_pass_through(name, tmp_path):
    with ExitStack() as stack:
        servers = [stack.enter_context(showing_server(tmp_path, api_key="secret")) for _ in range(2)]
        for server in servers:
            server.say("<think>\nHm\n</think>\n\n" + write_call("hermes", {"city": "Oslo"}))
        client = ClientWithKey(stack.enter_context(router(name, servers, *OPTIONS)).url)

        # More than would open a circuit breaker for each replica.
        for _ in range(25):
            refusal = client.request(CHAT, {"model": "other", "messages": [say("user", "Rain?")]})
            assert (refusal.status, refusal.error()["code"]) == (404, "model_not_found")

        body = {"messages": [say("user", "Rain?")], "tools": TOOLS}
        deltas = [event["choices"][0]["delta"] for event in client.stream(CHAT, body)]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm"
        pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert json.loads("".join(piece["arguments"] for piece in pieces)) == {"city": "Oslo"}

        # The reply goes back as history, and reaches the template whole.
        message = client.json(CHAT, body)["choices"][0]["message"]
        body["messages"] += [message, say("tool", "Sleet", tool_call_id=message["tool_calls"][0]["id"])]
        for server in servers:
            server.engine.prompts.clear()
        client.json(CHAT, body)
        [chosen] = [server for server in servers if server.engine.prompts]
        routed = chosen.last_prompt()
        ClientWithKey(chosen.url).json(CHAT, body)
        assert routed == chosen.last_prompt()
        assert all(text in routed for text in ("Hm", "Oslo", "Sleet"))

        tools = [{"type": "function", **TOOLS[0]["function"]}]
        output = client.json(RESPONSES, {"input": "Rain?", "tools": tools})["output"]
        assert [item["type"] for item in output] == ["reasoning", "function_call"]


def test_sglang_router_reads_loads_and_merges_metrics(tmp_path):
    skip_unless_installed("sglang-router")
    with (
        showing_server(tmp_path) as busy,
        showing_server(tmp_path) as idle,
        router("sglang-router", [busy, idle]) as client,
    ):
        busy.say("Yes", reason=None)
        with closing(busy.send("/generate", {"input_ids": [1, 2]})):

            def loads():
                return {entry["worker"]: entry["load"] for entry in client.json("/get_loads")["workers"]}

            wait_until(lambda: loads() == {busy.url: 2 + len("Yes"), idle.url: 0})
        assert idle.request("/nowhere").status == 404
        merged = client.request("/engine_metrics").body.decode()
        assert f'nybble_http_errors_total{{status="404",worker_addr="{idle.url}"}} 1' in merged
