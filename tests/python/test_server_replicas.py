"""What routers ask of a replica. test_server_routers.py runs the routers themselves."""

import pytest

import nybble
from reply_formats import SCHEMA, calling, say
from scripted_server import showing_server
from serving import CHAT, COMPLETIONS, RESPONSES, receive, wait_until

KEY = {"Authorization": "Bearer secret"}
QUESTION = [say("user", "Rain?")]
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
# Too long for the context, by less than the room that a reply gets unless it asks for less.
LONG_CHAT = [say("user", "a" * 45_000), say("assistant", "b" * 45_000), *QUESTION]


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with showing_server(tmp_path_factory.mktemp("replica")) as server:
        server.say("Yes")
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": QUESTION, "stream": True}),
        (CHAT, {"messages": [*QUESTION, calling("{}"), say("tool", "No")], "tools": TOOLS}),
        (CHAT, {"messages": QUESTION, "reasoning_effort": "none", "tools": TOOLS, "tool_choice": "none"}),
        (CHAT, {"messages": LONG_CHAT, "truncation": "auto", "max_tokens": 5}),
        (RESPONSES, {"input": "Rain?", "instructions": "Guess", "tools": [{"type": "function", **FUNCTION}]}),
        (RESPONSES, {"input": LONG_CHAT, "truncation": "auto", "max_output_tokens": 5}),
        (COMPLETIONS, {"prompt": "Rain?"}),
        (COMPLETIONS, {"prompt": ["Rain?", "é" * 3000, [5, 6]]}),
    ],
)
def test_rendering_gives_the_prompt_and_generates_nothing(replica, path, body):
    replica.engine.prompts.clear()
    rendered = replica.json(f"{path}/render", body)
    assert replica.engine.prompts == []
    assert replica.request(path, body).status == 200
    entries = rendered if path == COMPLETIONS else [rendered]
    assert entries == [{"model": "scripted", "token_ids": prompt} for prompt in replica.engine.prompts]


@pytest.mark.parametrize(
    ("path", "field", "prompt"),
    [(CHAT, "messages", QUESTION), (RESPONSES, "input", "a"), (COMPLETIONS, "prompt", "a")],
)
def test_rendering_checks_the_body_and_the_model(replica, path, field, prompt):
    missing = replica.request(f"{path}/render", {})
    assert (missing.status, missing.error()["param"]) == (400, field)
    assert replica.request(f"{path}/render", {field: prompt, "model": "other"}).status == 404


def test_server_info_names_the_model_and_no_path(replica):
    expected = {
        "served_model_name": "scripted",
        "version": nybble.__version__,
        "context_length": replica.engine.max_model_len,
        "dp_size": 1,
    }
    assert replica.json("/server_info") == replica.json("/get_server_info") == expected


def test_the_model_unknown_stands_for_none(replica):
    assert replica.json(CHAT, {"model": "unknown", "messages": QUESTION})["model"] == "scripted"
    assert replica.request("/v1/models/unknown").status == 404


def test_load_counts_unfinished_sequences_and_their_tokens(tmp_path):
    def load(sequences, tokens):
        return [{"dp_rank": 0, "num_reqs": sequences, "num_waiting_reqs": 0, "num_tokens": tokens}]

    with showing_server(tmp_path) as server:
        server.say("Yes", reason=None)
        request = server.send(COMPLETIONS, {"prompt": [1, 2, 3, 4], "n": 2})
        wait_until(lambda: server.json("/get_load") == load(2, 2 * (4 + len("Yes"))))
        server.engine.send([0], "stop")
        assert receive(request).status == 200
        assert server.json("/get_load") == load(0, 0)

        assert server.json("/health_generate") == {"status": "ok"}
        server.engine.fail("the device is lost")
        assert [server.request(path).status for path in ("/get_load", "/health_generate")] == [503, 503]


def test_every_metric_has_a_sample_from_the_start(tmp_path):
    with showing_server(tmp_path) as server:
        lines = server.request("/metrics").body.decode().splitlines()
    for line, following in zip(lines, [*lines[1:], "#"], strict=True):
        assert not (line.startswith("# TYPE") and following.startswith("#")), line


def test_the_routes_need_the_key_and_refuse_web_pages(tmp_path):
    requests = [
        (path, None) for path in ("/server_info", "/get_server_info", "/get_load", "/health_generate")
    ]
    requests += [(f"{CHAT}/render", {"messages": QUESTION}), (f"{COMPLETIONS}/render", {"prompt": "a"})]
    requests += [(f"{RESPONSES}/render", {"input": "a"})]
    with showing_server(tmp_path, api_key="secret") as server:
        for path, body in requests:
            callers = [KEY, {}, KEY | {"Origin": "https://example.com"}]
            assert [server.request(path, body, headers).status for headers in callers] == [200, 401, 403]
