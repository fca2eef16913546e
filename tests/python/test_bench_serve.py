"""`nybble bench serve`, against a mock of another OpenAI-compatible server and against `nybble serve`."""

import asyncio
import json
import socket
import subprocess
import threading

import numpy as np
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from command_line import COMMAND, TIMEOUT_SECONDS, nybble_command, refusal, succeed
from nybble._load import report, workload
from nybble._load.client import Run
from nybble._load.connection import ResponseParser
from nybble._load.reply import Reply
from serving import serve
from text_files import write_byte_tokenizer, write_sentencepiece_tokenizer

SMALL_LOAD = ("--input-len", 12, "--output-len", 5, "--num-prompts", 6)
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def token_event(finish_reason=None):
    return event(choices=[{"text": "é", "finish_reason": finish_reason}], usage=None)


def usage_event(completion_tokens, **more):
    return event(choices=[], usage={"completion_tokens": completion_tokens, **more})


class MockServer:
    """Records requests. Tests replace `answer`, which gives the stream for the n-th, or a whole response."""

    def __init__(self):
        self.bodies = []
        self.client_ports = set()
        self.models = [{"id": "first"}, {"id": "second"}]
        self.api_key = None
        self.answer = lambda index: 5 * token_event() + usage_event(5, prompt_tokens=13) + DONE
        self.hold_until_open = 1
        self.most_open = self._open = 0
        self._crowded = asyncio.Event()
        application = web.Application()
        application.add_routes([web.get("/v1/models", self._list), web.post("/v1/{route:.*}", self._stream)])
        self.runner = web.AppRunner(application, shutdown_timeout=1)

    async def start(self):
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, backlog=1024).start()
        self.port = self.runner.addresses[0][1]

    async def _list(self, request):
        if request.headers.get("Authorization") != (self.api_key and f"Bearer {self.api_key}"):
            raise web.HTTPUnauthorized
        if self.models is None:
            raise web.HTTPNotFound
        return web.json_response({"data": self.models})

    async def _stream(self, request):
        self.bodies.append({"path": request.path, **await request.json()})
        self.client_ports.add(request.transport.get_extra_info("peername")[1])
        answer = self.answer(len(self.bodies) - 1)
        if isinstance(answer, web.Response):
            return answer
        self._open += 1
        self.most_open = max(self.most_open, self._open)
        if self._open >= self.hold_until_open:
            self._crowded.set()
        await self._crowded.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(answer or token_event())
        await asyncio.sleep(0.01)  # Gives a client that ignores its limit the time to show it.
        self._open -= 1
        if answer is None:
            request.transport.close()
        return response


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    server, loop = MockServer(), asyncio.new_event_loop()
    loop.run_until_complete(server.start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(server.runner.cleanup())
    loop.close()


def command(server, *options):
    return ("bench", "serve", "--port", server.port, *SMALL_LOAD, *options)


def bench(server, *options, **environment):
    return json.loads(succeed(*command(server, "--json", *options), **environment).stdout)


def write_word_tokenizer(folder, vocabulary_size):
    """Trained on made-up words, so that tokens merge and split as real ones do. It adds a start token."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefgh"), random.integers(2, 6))) for _ in range(20000)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary_size, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([" ".join(words)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))


def test_latencies_follow_vllms_definitions():
    slow, single, failed = Reply(sent_at=10), Reply(sent_at=20), Reply(sent_at=0)
    slow.receive(event(choices=[{"delta": {"role": "assistant"}}]), 11)  # It counts, though it has no text.
    slow.receive(token_event(), 13)
    slow.receive(token_event("length"), 19)
    slow.receive(usage_event(5, prompt_tokens=7, prompt_tokens_details={"cached_tokens": 4}) + DONE, 99)
    single.receive(token_event("length") + usage_event(1), 23)
    failed.receive(token_event() + event(error={"message": "lost"}), 500)

    run = Run([slow, single, failed], seconds=2, cpu_seconds=0.5)
    figures = report.summarize(run, input_length=3, output_length=1)
    assert figures.pop("failures") == {"error in the stream: lost": 1}
    assert figures.pop("warnings") == []
    assert figures == pytest.approx(
        {"duration": 2, "completed": 2, "failed": 1, "client_cpu_share": 0.25, "total_events": 4}
        | {"total_input_tokens": 10, "cached_input_tokens": 4, "total_output_tokens": 6}
        | {"request_throughput": 1, "output_throughput": 3, "total_token_throughput": 8}
        | {"mean_ttft_ms": 2000, "median_ttft_ms": 2000, "p99_ttft_ms": 2980}
        | {"mean_tpot_ms": 2000, "median_tpot_ms": 2000, "p99_tpot_ms": 2000}
        | {"mean_itl_ms": 4000, "median_itl_ms": 4000, "p99_itl_ms": 5960}
        | {"mean_e2el_ms": 6000, "median_e2el_ms": 6000, "p99_e2el_ms": 8940}
    )


def test_a_busy_client_says_so():
    figures = report.summarize(Run([], seconds=10, cpu_seconds=9.5), input_length=1, output_length=1)
    assert "kept a core busy" in figures["warnings"][0]


@given(size=st.integers(1, 400), newline=st.sampled_from([b"\n", b"\r\n"]), space=st.booleans())
def test_a_stream_reads_the_same_however_it_is_cut_and_spelled(size, newline, space):
    stream = b": ping\n\nevent: token\n" + 3 * token_event() + usage_event(4) + DONE.strip()
    stream = stream.replace(b"\n", newline).replace(b"data: ", b"data: " if space else b"data:")
    reply = Reply(0)
    for start in range(0, len(stream), size):
        reply.receive(stream[start : start + size], 1)
    reply.end(1)
    assert (reply.failure, len(reply.event_times), reply.usage.completion_tokens) == (None, 3, 4)


@given(size=st.integers(1, 100))
@pytest.mark.parametrize(
    ("response", "keeps_alive"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 11\r\n\r\nhello\r\n\r\n0!", True),
        (b"HTTP/1.1 200 OK\r\nconnection: Close\r\ncontent-length:11\r\n\r\nhello\r\n\r\n0!", False),
        (
            b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"A;note\r\nhello\r\n\r\n0\r\n1\r\n!\r\n0\r\nTrailer: 1\r\n\r\n",
            True,
        ),
    ],
)
def test_a_response_ends_at_its_last_byte_however_it_is_cut(response, keeps_alive, size):
    body = bytearray()
    parser = ResponseParser(body.extend)
    for start in range(0, len(response), size):
        assert not parser.is_complete
        parser.feed(response[start : start + size])
    assert parser.is_complete
    assert (parser.status, body, parser.keeps_alive) == (200, b"hello\r\n\r\n0!", keeps_alive)


@pytest.mark.parametrize(
    ("headers", "is_whole"),
    [(b"", True), (b"Content-Length: 9\r\n", False), (b"Transfer-Encoding: chunked\r\n", False)],
)
def test_closing_completes_only_a_response_of_unknown_length(headers, is_whole):
    parser = ResponseParser(bytearray().extend)
    parser.feed(b"HTTP/1.1 200 OK\r\n" + headers + b"\r\n12")
    parser.feed_end()
    assert parser.is_complete == is_whole


@pytest.mark.parametrize("surplus", [b"junk", b"HTTP/1.1 500 No\r\nContent-Length: 1\r\n\r\n!"])
def test_bytes_after_a_response_spoil_only_the_connection(surplus):
    body = bytearray()
    parser = ResponseParser(body.extend)
    parser.feed(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi" + surplus)
    assert (parser.is_complete, parser.status, body, parser.keeps_alive) == (True, 200, b"hi", False)


def test_headers_without_end_are_refused():
    with pytest.raises(ValueError, match="too long"):
        ResponseParser(bytearray().extend).feed(b"HTTP/1.1 200 OK\r\nPadding: " + b"x" * 2**16)


def test_a_port_that_does_not_speak_http():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def greet():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"hello\n")

        threading.Thread(target=greet, daemon=True).start()
        assert "not valid HTTP" in refusal("bench", "serve", "--port", listener.getsockname()[1])


def test_arrivals_are_poisson_at_the_rate():
    times = workload.arrival_seconds(np.random.default_rng(0), 10000, 50)
    gaps = np.diff(times)
    assert times[-1] == pytest.approx(200)
    assert gaps.min() >= 0
    assert gaps.std() == pytest.approx(1 / 50, rel=0.05)
    assert workload.arrival_seconds(np.random.default_rng(0), 3, float("inf")) == [0, 0, 0]


def test_requests_and_counts(mock):
    figures = bench(mock, "--vocab-size", 6)
    prompts = [body.pop("prompt") for body in mock.bodies]
    assert np.shape(prompts) == (6, 12)
    assert np.max(prompts) == 5
    assert sorted(prompt[0] for prompt in prompts) == list(range(6))
    expected = {"path": "/v1/completions", "model": "first", "max_tokens": 5, "ignore_eos": True}
    assert mock.bodies == 6 * [expected | {"stream": True, "stream_options": {"include_usage": True}}]
    assert (figures["completed"], figures["failed"], figures["warnings"]) == (6, 0, [])
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (6 * 13, 6 * 5)
    assert figures["request_rate"] is None


def test_prompts_repeat_only_with_the_seed(mock):
    seed = bench(mock)["seed"]
    bench(mock, "--seed", seed)
    bench(mock)
    prompts = [body["prompt"] for body in mock.bodies]
    assert sorted(prompts[:6]) == sorted(prompts[6:12]) != sorted(prompts[12:])


@pytest.mark.parametrize(
    "write",
    [
        write_byte_tokenizer,
        write_sentencepiece_tokenizer,
        lambda folder: write_word_tokenizer(folder, 200),
        lambda folder: write_word_tokenizer(folder, 4000),
    ],
    ids=["bytes", "sentencepiece", "pieces", "words"],
)
def test_text_prompts_have_the_exact_length(mock, tmp_path, write):
    write(tmp_path)
    bench(mock, "--tokenizer", tmp_path, "--input-len", 50, "--seed", 0)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    prompts = {body["prompt"] for body in mock.bodies}
    assert [len(tokenizer.encode(prompt)) for prompt in prompts] == 6 * [50]


def test_chat_takes_the_served_models_tokenizer(mock, tmp_path):
    assert "give --tokenizer" in refusal(*command(mock, "--endpoint", "chat"))
    mock.models[1]["root"] = str(write_byte_tokenizer(tmp_path))
    bench(mock, "--endpoint", "/v1/chat/completions", "--model", "second", "--temperature", 0)
    body = mock.bodies[0]
    assert (body["path"], body["model"], body["temperature"]) == ("/v1/chat/completions", "second", 0)
    assert (len(body["messages"][0]["content"]), body["max_completion_tokens"]) == (12, 5)


def test_max_concurrency_is_reached_and_never_passed(mock):
    mock.hold_until_open = 4
    assert bench(mock, "--num-prompts", 20, "--max-concurrency", 4)["completed"] == 20
    assert mock.most_open == len(mock.client_ports) == 4


def test_more_streams_than_the_soft_limit_of_open_files(mock):
    mock.hold_until_open = 200
    arguments = [*COMMAND, *map(str, command(mock, "--num-prompts", 200))]
    limited = ["sh", "-c", 'ulimit -S -n 64 && exec "$@"', "sh", *arguments]
    assert "200 answered and 0 failed" in subprocess.check_output(limited, text=True, timeout=TIMEOUT_SECONDS)


def test_a_run_lasts_as_long_as_its_arrivals(mock):
    assert bench(mock, "--request-rate", 20)["duration"] > 0.9 * 6 / 20


def test_table(mock):
    mock.answer = lambda index: token_event("length") + usage_event(1)
    url = f"http://127.0.0.1:{mock.port}"
    lines = succeed(*command(mock, "--base-url", f"{url}/v1/", "--output-len", 1)).stdout.splitlines()
    assert lines[0].split() == ["Server", "first", "at", f"{url}/v1/completions"]
    rows = {line.split()[0]: line.split()[-3:] for line in lines if line.strip()}
    assert rows["Milliseconds"] == ["Mean", "Median", "P99"]
    assert all(float(figure) > 0 for figure in rows["TTFT"] + rows["End"])
    assert rows["TPOT"] == rows["ITL"] == ["-", "-", "-"]


def test_short_and_uncounted_replies_are_pointed_out(mock):
    mock.answer = lambda index: 3 * token_event() + (usage_event(4) if index < 2 else b"") + DONE
    result = succeed(*command(mock, "--json"))
    assert json.loads(result.stdout)["total_output_tokens"] == 2 * 4 + 4 * 3
    assert "2 of 6 replies had fewer than the 5 tokens asked for, the shortest 4" in result.stderr
    assert "4 of 6 replies had no usage" in result.stderr


def test_failures_are_counted_by_cause(mock):
    causes = {
        "HTTP 400: too long": web.json_response({"error": {"message": "too long"}}, status=400),
        "HTTP 502: Bad gateway": web.Response(text="Bad\ngateway", status=502),
        "the reply had no streamed event with choices": web.json_response({"choices": [{"text": "a"}]}),
        "error in the stream: no memory": token_event() + event(error={"message": "no memory"}) + DONE,
        "an event is not in OpenAI's form: hello": token_event() + b"data: hello\n\n" + DONE,
        "the stream ended with neither a finish reason nor [DONE]": token_event(),
        "the connection broke during the reply": None,
    }
    mock.answer = [*causes.values(), 5 * token_event() + usage_event(5) + DONE].__getitem__
    result = nybble_command(*command(mock, "--json", "--num-prompts", 8))
    figures = json.loads(result.stdout)
    assert figures["failures"] == dict.fromkeys(causes, 1)
    assert (figures["completed"], figures["total_output_tokens"], result.returncode) == (1, 5, 1)
    assert "error: 7 of 8 requests failed" in result.stderr


def test_no_figures_when_every_request_fails(mock):
    mock.answer = lambda index: web.json_response({"error": "no such model"}, status=404)
    assert "6 failed: HTTP 404: no such model" in refusal(*command(mock))


def test_no_server():
    with socket.socket() as reserved:  # Bound but not listening, so nobody else can have the port.
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        assert f"no server answers at http://127.0.0.1:{port}" in refusal("bench", "serve", "--port", port)


def test_api_key_and_a_server_without_a_model_list(mock):
    mock.api_key, mock.models = "secret", None
    assert "HTTP 401: check --api-key" in refusal(*command(mock))
    assert "name one with --model" in refusal(*command(mock, "--api-key", "secret"))
    figures = bench(mock, "--model", "mine", OPENAI_API_KEY="secret")
    assert figures["model"] == "mine"
    assert "secret" not in str(figures)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--num-prompts", 0),
        ("--max-concurrency", 0),
        ("--request-rate", 0),
        ("--request-rate", "nan"),
        ("--temperature", "inf"),
        ("--endpoint", "embeddings"),
        ("--base-url", "127.0.0.1"),
        ("--base-url", "http://127.0.0.1:port"),
        ("--api-key", "a\nb"),
    ],
)
def test_bad_options(mock, option, value):
    assert option in refusal(*command(mock, option, value))
    assert mock.bodies == []


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_against_nybble_serve(pristine_chat_model, endpoint):
    with serve(pristine_chat_model, "--device", "cpu", "--api-key", "secret") as server:
        figures = bench(server, "--endpoint", endpoint, "--vocab-size", 256, "--api-key", "secret")
    template_tokens = 3 if endpoint == "chat" else 0
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (6 * (12 + template_tokens), 30)
    assert (figures["cached_input_tokens"], figures["failed"]) == (0, 0)
    assert 0 < figures["mean_ttft_ms"] <= figures["mean_e2el_ms"]
