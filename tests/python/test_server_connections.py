"""Clients that send too slowly, never read, or hold too much, over a scripted engine with small limits."""

import contextlib
import gzip
import http.client
import json
import socket
import threading
import time

import pytest

from command_line import TIMEOUT_SECONDS
from nybble._server import limits
from nybble._text.codec import TextCodec
from scripted_server import scripted_server
from serving import receive, wait_until
from text_files import write_byte_tokenizer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"prompt": "Hi"}
SLOW = {"messages": [{"role": "user", "content": "slow"}]}
HALF_A_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-More: "


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(tokenizer_folder, monkeypatch, cleanup):
    """Starts a server with some of the `limits` replaced."""
    monkeypatch.setattr("nybble._server.connections._SWEEP_SECONDS", 0.02)

    def start(max_sequences=16384, **replaced):
        for name, value in replaced.items():
            monkeypatch.setattr(limits, name, value)
        server = cleanup.enter_context(scripted_server(tokenizer_folder, max_sequences=max_sequences))
        server.say("Yes")
        return server

    return start


def connect(server, cleanup, data=b""):
    connection = cleanup.enter_context(socket.create_connection(("127.0.0.1", server.port), TIMEOUT_SECONDS))
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def is_closed(connection):
    """Waits for the server to close it, or to send something."""
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


def test_a_request_that_stops_arriving_is_timed_out(start, cleanup):
    server = start(READ_SECONDS=1.0)  # Time enough to send a head on a busy machine.
    kept_alive = cleanup.enter_context(contextlib.closing(server.send("/health")))
    kept_alive.getresponse().read()
    kept_alive.sock.sendall(HALF_A_HEAD)
    silent, half_head = connect(server, cleanup), connect(server, cleanup, HALF_A_HEAD)
    half_bodies = [
        server.send(COMPLETIONS, b'{"prompt', {"Content-Length": "1000"}),
        server.send("/tokenize", b"5\r\n{", {"Transfer-Encoding": "chunked"}),
    ]
    assert all(map(is_closed, [silent, half_head, kept_alive.sock]))
    for reply in map(receive, half_bodies):
        assert (reply.status, "too slowly" in reply.error()["message"]) == (408, True)


@pytest.mark.parametrize("opening", [HALF_A_HEAD, HALF_A_HEAD + b"1\r\nContent-Length: 1000000\r\n\r\n"])
def test_a_trickle_does_not_keep_a_request_alive(start, cleanup, opening):
    connection = connect(start(READ_SECONDS=0.2), cleanup, opening)
    with pytest.raises(ConnectionError):
        for _ in range(2000):
            connection.sendall(b" ")
            time.sleep(0.01)


def test_the_read_timeout_spares_a_steady_body_a_long_reply_and_a_kept_connection(start):
    server = start(READ_SECONDS=1.0)
    kept_alive = server.send("/health")
    kept_alive.getresponse().read()
    server.say("Yes", reason=None)
    waiting = server.send(COMPLETIONS, HI)

    def pieces():
        yield json.dumps(HI).encode()
        for _ in range(30):
            time.sleep(0.05)
            yield b" " * limits.BODY_BYTES_PER_SECOND

    steady = http.client.HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT_SECONDS)
    steady.request("POST", "/tokenize", pieces())
    kept_alive.request("GET", "/health")
    server.engine.send([0], "stop")
    assert [receive(connection).status for connection in (steady, kept_alive, waiting)] == [200] * 3


def test_long_headers_are_refused_whole_or_not(start, cleanup):
    server = start()
    headers = {f"X-{index}": "a" * 8000 for index in range(5)}
    assert server.request("/health", None, headers).status == 431
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
    connection = connect(server, cleanup, HALF_A_HEAD + b"1\r\n" + lines)
    connection.settimeout(limits.READ_SECONDS / 2)
    assert is_closed(connection)


def test_a_compressed_body_is_refused_unopened(start):
    reply = start().request(COMPLETIONS, gzip.compress(b" " * (32 << 20), 1), {"Content-Encoding": "gzip"})
    assert (reply.status, "compressed" in reply.error()["message"]) == (415, True)


def test_a_reader_that_never_reads_is_dropped_and_its_request_cancelled(start, cleanup):
    server = start(SILENT_SECONDS=0.2)
    server.say("abcdefghij" * 3000, reason=None, sizes=[10])  # /generate repeats it all in each event.
    cleanup.enter_context(contextlib.closing(server.send("/generate", {"text": "Hi", "stream": True})))
    wait_until(lambda: server.engine.prompts)
    server.wait_for_open(0)


def test_idle_connections_make_way_and_requests_leave_room_for_health(start, cleanup):
    server = start(max_sequences=24, CONNECTIONS_BEYOND_QUEUE=0)
    server.say("Yes", reason=None)
    running = [server.send(COMPLETIONS, HI) for _ in range(17)]
    server.wait_for_open(17)
    openings = [b"", HALF_A_HEAD] * 10
    idle = [connect(server, cleanup, opening) for opening in openings]
    running.append(server.send(COMPLETIONS, HI))
    server.wait_for_open(18)
    refused = server.request(COMPLETIONS, HI)
    assert (refused.status, refused.error()["code"]) == (429, "too_many_connections")
    assert server.request("/health").status == 200
    idle[0].settimeout(limits.READ_SECONDS / 2)
    assert is_closed(idle[0])
    server.engine.send([0], "stop")
    assert {receive(connection).status for connection in running} == {200}


def test_large_requests_cannot_fill_the_memory_for_small_ones(start):
    server = start(OPEN_REQUEST_BYTES=16 << 20)
    server.say("Yes", reason=None)
    large = {"prompt": [100] * 90_000}  # About 6 MiB, as it is counted.
    first = server.send(COMPLETIONS, large)
    server.wait_for_open(1)
    refused = server.request(COMPLETIONS, large)
    assert (refused.status, refused.error()["code"]) == (429, "memory_full")
    server.say("Yes")
    assert server.request(COMPLETIONS, HI).status == 200
    server.engine.send([0], "stop")
    assert receive(first).status == 200
    wait_until(lambda: server.request(COMPLETIONS, large).status == 200)


def test_output_that_outgrows_the_memory_fails_its_own_request(start, monkeypatch):
    monkeypatch.setattr("nybble._server.budget._ASSURED_BYTES", 0)
    server = start(OPEN_REQUEST_BYTES=1 << 20)
    server.say("a" * 20_000, reason=None, sizes=[100])
    reply = server.request(COMPLETIONS, HI)
    assert (reply.status, reply.error()["code"]) == (503, "memory_full")
    server.wait_for_open(0)
    server.say("Yes")
    assert server.request(COMPLETIONS, HI).status == 200


@pytest.fixture
def slow_chats(start, cleanup, monkeypatch):
    """A server, the chats saying "slow" that have taken a thread, and the event that lets them go on."""
    held, released, encode_chat = [], threading.Event(), TextCodec.encode_chat

    def held_encode(codec, messages, *arguments, **options):
        if messages[0]["content"] == "slow":
            held.append(messages)
            released.wait()
        return encode_chat(codec, messages, *arguments, **options)

    monkeypatch.setattr(TextCodec, "encode_chat", held_encode)
    server = start()
    cleanup.callback(released.set)
    return server, held, released


def test_slow_templates_leave_threads_for_other_clients_and_other_routes(slow_chats):
    server, held, _ = slow_chats
    for _ in range(40):  # To disconnect frees no thread.
        with contextlib.closing(server.send(CHAT, SLOW)):
            assert server.request("/health").status == 200
    wait_until(lambda: held)
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert server.request(CHAT, chat, {"Authorization": "Bearer another"}).status == 200
    assert server.request(COMPLETIONS, {"prompt": "a" * 6000}).status == 200
    assert len(held) <= 8


def test_work_that_waits_for_a_thread_goes_with_its_client(slow_chats):
    server, held, released = slow_chats
    for index in range(40):
        with contextlib.closing(server.send(CHAT, SLOW, {"Authorization": f"Bearer {index}"})) as connection:
            wait_until(lambda index=index: len(held) == min(index + 1, 16))
            assert server.request("/health").status == 200
            connection.sock.shutdown(socket.SHUT_WR)
            assert is_closed(connection.sock)
    released.set()
    assert server.request(CHAT, SLOW).status == 200
    assert len(held) == 17


def test_a_shutdown_answers_requests_whose_prompts_are_not_built_yet(slow_chats):
    server, held, _ = slow_chats
    waiting = [server.send(CHAT, SLOW) for _ in range(8)]
    wait_until(lambda: len(held) == 8)
    server.stop()
    server.stop()
    assert [receive(connection).status for connection in waiting] == [503] * 8


def test_earlier_calls_past_the_limit_reach_the_template_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_VALUES", 20)
    template = "{% for call in messages[0].tool_calls %}{{ call.function.arguments is string }} {% endfor %}"
    texts = [json.dumps({"a": [1] * count}) for count in (14, 14, 1, 30)]
    calls = [{"function": {"name": "f", "arguments": text}} for text in texts]
    shown = template + "{{ messages[0].tool_calls[-1].function.arguments }}"
    with scripted_server(write_byte_tokenizer(tmp_path, chat_template=shown)) as server:
        server.json(CHAT, {"messages": [{"role": "assistant", "tool_calls": calls}]})
        assert server.last_prompt() == "False True False True " + texts[-1]


@pytest.mark.parametrize("disconnects", [False, True])
def test_a_large_request_joins_the_engine_on_a_thread_and_loses_no_output(start, monkeypatch, disconnects):
    server, released = start(), threading.Event()
    add_requests = server.engine.add_requests

    def held_add(requests, cache_scope):
        ids = add_requests(requests, cache_scope)
        if len(ids) > 1:
            released.wait()
        return ids

    monkeypatch.setattr(server.engine, "add_requests", held_add)
    server.say("Yes", reason=None)
    connection = server.send(COMPLETIONS, {"prompt": [100] * 10_000, "n": 20})
    try:
        server.wait_for_open(20)
        server.say("No")
        assert server.json(COMPLETIONS, HI)["choices"][0]["text"] == "No"
        if disconnects:
            connection.close()
            assert server.request("/health").status == 200
    finally:
        released.set()
    if not disconnects:
        server.engine.send([0], "stop")
        assert [choice["text"] for choice in receive(connection).json()["choices"]] == ["Yes"] * 20
    server.wait_for_open(0)
