"""The largest requests, against a real server under a cap on memory, while /health is asked without pause."""

import contextlib
import json
import os
import re
import resource
import select
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from command_line import TIMEOUT_SECONDS
from nybble import _core
from nybble._server import limits
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, children, is_running, receive, serve, wait_until
from text_files import TEMPLATE, write_json, write_sentencepiece_tokenizer

CONTEXT, SLOTS = 8192, 16
HELLO = [{"role": "user", "content": "Hello"}]
# The promise is half a second. It is checked in the event loop's own CPU time, which a busy machine does
# not stretch; by the clock, which also sees a thread that holds the GIL, the cap is generous.
MOST_LOOP_SECONDS, MOST_CLOCK_SECONDS = 0.5, 5.0
MOST_GROWTH_BYTES = 512 << 20
HARD_CAP_BYTES = 2 << 30


@pytest.fixture(scope="module")
def server(pristine_chat_model, tmp_path_factory):
    folder = shutil.copytree(pristine_chat_model, tmp_path_factory.mktemp("long") / "model")
    write_sentencepiece_tokenizer(folder)
    write_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE})
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"max_position_embeddings": CONTEXT})
    options = ["--device", "cpu", "--max-num-seqs", SLOTS, "--num-gpu-blocks-override", 2048]
    with serve(folder, *options, "--seed", 0, OMP_NUM_THREADS="1") as server:
        cap = memory_bytes(server, "VmData") + HARD_CAP_BYTES
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server


def memory_bytes(server, name="VmRSS"):
    return (
        int(re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1])
        << 10
    )


def loop_seconds(server):
    pid = server.process.pid
    user, system = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@pytest.fixture(autouse=True)
def watch(server, record_property, without_gc):
    """A collection in this process would stretch a sample, by as much as earlier tests left in memory."""
    samples, is_over = [], threading.Event()

    def ask():
        while not is_over.wait(0.02):
            clock, loop = time.monotonic(), loop_seconds(server)
            status = server.request("/health").status
            samples.append(
                (status, loop_seconds(server) - loop, time.monotonic() - clock, memory_bytes(server))
            )

    before = memory_bytes(server)
    thread = threading.Thread(target=ask)
    thread.start()
    yield
    count = len(samples)
    wait_until(lambda: len(samples) > count or not thread.is_alive())
    assert thread.is_alive()
    is_over.set()
    thread.join()
    status, loop, clock, memory = map(max, zip(*samples, strict=True))
    record_property("worst", f"loop {loop:.2f} s, clock {clock:.2f} s, {(memory - before) >> 20} MiB")
    assert status == 200
    assert loop < MOST_LOOP_SECONDS
    assert clock < MOST_CLOCK_SECONDS
    assert memory - before < MOST_GROWTH_BYTES
    wait_until(lambda: is_idle(server))


def is_idle(server):
    return not server.metric("vllm:num_requests_running") and not server.metric("vllm:num_requests_waiting")


def filled(opening, item, closing):
    """A body of nearly the largest size."""
    return opening + item * ((limits.BODY_BYTES - 1000) // len(item)) + closing


def assert_refused(reply, words):
    assert (reply.status, words in reply.error()["message"]) == (400, True), reply.body


def test_long_lists_of_settings_are_refused_by_name(server):
    stop_tokens = {"stop_token_ids": [1] * 100_000}
    assert_refused(server.request(COMPLETIONS, {"prompt": [[1]] * 4096, **stop_tokens}), "stop_token_ids")
    assert_refused(
        server.request("/generate", {"text": "a", "sampling_params": stop_tokens}), "stop_token_ids"
    )
    for count in (500_000, 1_000_000):
        biases = b",".join(b'"%d":1' % token for token in range(count))
        reply = server.request(COMPLETIONS, b'{"prompt":"a","logit_bias":{%b}}' % biases)
        assert_refused(reply, "logit_bias takes the body past the limit")


def test_the_most_settings_for_the_most_sequences(server):
    settings = {"stop_token_ids": [1] * _core.MOST_STOP_TOKENS, "logit_bias": dict.fromkeys(range(256), 1)}
    body = {"prompt": [[1]] * 32, "n": limits.N, "seed": 1, "max_tokens": 1, **settings}
    choices = server.json(COMPLETIONS, body)["choices"]
    assert [choice["index"] for choice in choices] == list(range(limits.SEQUENCES))


@pytest.mark.parametrize(("prompts", "n"), [(2040, 1), (16, limits.N)])
def test_the_most_prompt_tokens_and_then_a_disconnect(server, prompts, n):
    prompt = b"[%b]" % b",".join([b"5"] * 4096)
    body = b'{"prompt":[%b],"n":%d,"stream":true}' % (b",".join([prompt] * prompts), n)
    with contextlib.closing(server.send(COMPLETIONS, body)) as connection:
        assert connection.getresponse().status == 200


def test_one_prompt_of_eight_million_tokens(server):
    assert_refused(server.request("/generate", filled(b'{"input_ids":[', b"5,", b"5]}")), "context length")


def test_long_lists_that_come_together_are_not_all_parsed_together(server):
    body = b'{"prompt":[%b5]}' % (b"300," * 2_000_000)  # 100 MiB as a list.
    with ThreadPoolExecutor(8) as pool:
        for reply in pool.map(lambda _: server.request(COMPLETIONS, body), range(8)):
            assert_refused(reply, "context length")


def test_an_unknown_field_is_skipped_whatever_it_holds(server):
    body = filled(b'{"prompt":"a","new":[', b"[],", b"[]]}")
    assert [server.request(path, body).status for path in (COMPLETIONS, "/tokenize")] == [200, 200]


@pytest.mark.parametrize(
    ("path", "field", "item"),
    [
        (COMPLETIONS, "prompt", b"[],"),
        (COMPLETIONS, "response_format", b'"\\\\","\\"",'),
        (CHAT, "tools", b"{},"),
        (CHAT, "chat_template_kwargs", b"1,"),
        (RESPONSES, "include", b'"ab",'),
        ("/generate", "sampling_params", b"0.5,"),
        ("/detokenize", "tokens", b"9" * 4000 + b","),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_many_values_are_refused_before_they_are_parsed(server, path, field, item):
    reply = server.request(path, filled(b'{"%b":[' % field.encode(), item, b"0]}"))
    assert_refused(reply, f"{field} takes the body past the limit")


def test_numbers_that_are_slow_to_round_count_as_many(server):
    body = b'{"prompt":[%b0]}' % (b"24703282292062327208829e-346," * 170_000)
    assert_refused(server.request(COMPLETIONS, body), "prompt takes the body past the limit")


def test_the_most_values_are_parsed_and_text_does_not_count(server):
    variables = {"unused": [[]] * (limits.JSON_VALUES - 100), "text": '[{"\\' * limits.JSON_VALUES}
    body = {"messages": HELLO, "chat_template_kwargs": variables}
    assert server.json("/tokenize", body)["tokens"] == server.json("/tokenize", {"messages": HELLO})["tokens"]


@pytest.mark.parametrize("item", ["[],", "1,"])
def test_an_earlier_call_with_millions_of_values_is_neither_parsed_nor_refused(server, item):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": f"[{item * 5_000_000}0]"}
    assert server.request(RESPONSES, {"input": [call], "max_output_tokens": 1}).status == 200


def test_a_message_of_the_most_blocks(server):
    results = [{"type": "tool_result", "tool_use_id": "a"}] * (limits.JSON_VALUES // 8)
    body = {"messages": [{"role": "user", "content": results}], "max_tokens": 1}
    assert_refused(server.request(MESSAGES, body), "prompt is too long")


def doubling_schema(levels):
    both = [
        {"allOf": [{"anyOf": [{"$ref": f"#/$defs/{level + 1}"}, {"minLength": level}]}] * 2}
        for level in range(levels)
    ]
    return {"$ref": "#/$defs/0", "$defs": dict(enumerate([*both, {"type": "string"}]))}


def test_huge_deep_and_cyclic_schemas_at_once(server):
    schemas = [
        {"properties": {f"key{index}": {"type": "string"} for index in range(20_000)}},
        {"enum": ["a" * 1000 + str(index) for index in range(10_000)]},
        {"type": "array", "minItems": 10**9},
        {"$ref": "#"},
        doubling_schema(200),
    ]

    def ask(schema):
        given = {"type": "json_schema", "json_schema": {"schema": schema}}
        return server.request(CHAT, {"messages": HELLO, "max_tokens": 2, "response_format": given})

    with ThreadPoolExecutor(len(schemas)) as pool:
        for reply in pool.map(ask, schemas):
            assert reply.status == 200 or (reply.status, reply.error()["param"]) == (400, "response_format")


def test_a_body_in_chunks_of_one_byte(server):
    chunks = b'e\r\n{"prompt":"a"}\r\n' + b"1\r\n \r\n" * 500_000 + b"0\r\n\r\n"
    assert server.request("/tokenize", chunks, {"Transfer-Encoding": "chunked"}).status == 200


def test_half_sent_bodies_are_held_to_their_total(server):
    half, length = b" " * (limits.BODY_BYTES - 1000), {"Content-Length": str(limits.BODY_BYTES)}
    with contextlib.ExitStack() as stack:
        sent = [stack.enter_context(contextlib.closing(server.send(CHAT, half, length))) for _ in range(60)]
        answered, _, _ = select.select([connection.sock for connection in sent], [], [], 0)
        assert len(sent) - len(answered) <= limits.ARRIVING_BODY_BYTES // limits.BODY_BYTES + 1
        refused = receive(next(connection for connection in sent if connection.sock in answered))
        assert (refused.status, refused.error()["code"]) == (429, "memory_full")
        assert server.request(COMPLETIONS, {"prompt": "a", "max_tokens": 1}).status == 200


def test_long_texts_for_the_tokenizer(server):
    tokens = server.json("/tokenize", {"prompt": "語" * (CONTEXT * 8), "return_token_strs": True})
    assert len(tokens["tokens"]) == len(tokens["token_strs"]) == tokens["count"] == CONTEXT * 8 * 3 + 1
    assert server.json("/detokenize", {"tokens": tokens["tokens"]})["prompt"] == "語" * (CONTEXT * 8)
    assert_refused(server.request("/detokenize", filled(b'{"tokens":[', b"5,", b"5]}")), "tokens")


def test_an_echo_of_bytes_that_never_make_a_character(server):
    [_, *euro] = server.json("/tokenize", {"prompt": "€"})["tokens"]
    body = {"prompt": euro[1:2] * 8000, "echo": True, "logprobs": 0, "max_tokens": 0}
    [choice] = server.json(COMPLETIONS, body)["choices"]
    assert len(choice["logprobs"]["text_offset"]) == len(choice["logprobs"]["token_logprobs"]) == 8000


def test_a_streamed_echo_with_the_most_choices_and_logprobs(server):
    body = {"prompt": [5] * 160, "echo": True, "n": limits.N, "logprobs": 20, "max_tokens": 1}
    choices = [event["choices"][0] for event in server.stream(COMPLETIONS, body)]
    assert sorted(choice["index"] for choice in choices) == list(range(limits.N))
    assert {len(column) for choice in choices for column in choice["logprobs"].values()} == {161}
    assert_refused(server.request(COMPLETIONS, body | {"prompt": [5] * 8000}), "log-probabilities")


def test_a_late_reader_of_a_long_stream(server):
    settings = {"n": SLOTS, "max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    connection = server.send(CHAT, {"messages": HELLO, "stream": True, **settings})
    assert connection.sock.recv(1, socket.MSG_PEEK)
    wait_until(lambda: time.sleep(0.1) or is_idle(server))
    choices = [event["choices"][0] for event in receive(connection).events()]
    assert (
        sum(len(choice["logprobs"]["content"]) for choice in choices if choice.get("logprobs")) == SLOTS * 500
    )
    assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == list(range(SLOTS))


def test_a_huge_reply_is_not_made_for_a_reader_that_never_reads(server):
    """Each of 128 choices repeats a prompt with its token ids, and the 20 likeliest tokens at each."""
    body = {"input_ids": [5] * 64, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    body |= {"return_text_in_logprobs": True, "sampling_params": {"n": limits.N, "max_new_tokens": 1}}
    with contextlib.closing(server.send("/generate", body)) as connection:
        assert connection.getresponse().headers["Transfer-Encoding"] == "chunked"


def test_the_costliest_stop_strings(server):
    [letter] = server.json("/tokenize", {"prompt": "a"})["tokens"][-1:]
    stops = [
        "a" * (limits.STOP_STRING_CHARACTERS - 2) + f"{index:02}" for index in range(limits.STOP_STRINGS)
    ]
    body = {"prompt": "b", "n": 2, "max_tokens": 1200, "stop": stops, "logit_bias": {letter: 100}}
    choices = server.json(COMPLETIONS, body | {"ignore_eos": True})["choices"]
    assert [choice["text"] for choice in choices] == ["a" * 1200] * 2


def test_a_large_n_leaves_slots_for_others(server):
    body = {"prompt": "a", "n": limits.N, "max_tokens": CONTEXT, "ignore_eos": True}
    ended = server.metric("vllm:request_success_total")
    with contextlib.closing(server.send(COMPLETIONS, body)):
        wait_until(lambda: server.metric("vllm:num_requests_running") == SLOTS)
        assert server.json(COMPLETIONS, {"prompt": "b", "max_tokens": 4})["usage"]["completion_tokens"]
        assert server.metric("vllm:request_success_total") == ended + 1


def test_a_template_that_loops_holds_up_neither_health_nor_the_exit(pristine_chat_model):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'loop' %}" + loops + "{% endif %}" + TEMPLATE
    options = ["--device", "cpu", "--chat-template", template, "--shutdown-timeout", 0]
    with serve(pristine_chat_model, *options) as looping:
        stuck = looping.send(CHAT, {"messages": [{"role": "user", "content": "loop"}]})
        assert looping.request(CHAT, {"messages": HELLO, "max_tokens": 1}).status == 200
        assert looping.request("/health").status == 200
        [worker] = children(looping.process.pid)
        wait_until(lambda: children(worker))
        renderers = children(worker)
        os.killpg(worker, signal.SIGSTOP)  # So that the template never reaches its own limit.
        try:
            looping.process.terminate()
            assert receive(stuck).status == 503
            assert looping.process.wait(60) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker, signal.SIGCONT)
        wait_until(lambda: not any(map(is_running, [worker, *renderers])))


def test_idle_connections_cannot_use_up_the_descriptors(pristine_chat_model):
    with (
        serve(pristine_chat_model, "--device", "cpu", open_files=256) as small,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(600):
            stack.enter_context(socket.create_connection(("127.0.0.1", small.port), TIMEOUT_SECONDS))
        connection = small.send(CHAT, {"messages": HELLO, "max_tokens": 1})
        connection.sock.settimeout(limits.READ_SECONDS / 2)
        assert receive(connection).status == small.request("/health").status == 200
        assert "cannot accept" not in "".join(small.log)
