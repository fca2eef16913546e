"""Metrics, the log and TLS. The server with the real engine is started by a line written for vLLM."""

import gc
import http.client
import json
import logging
import os
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import nybble
from command_line import TIMEOUT_SECONDS
from nybble._server import limits, load_log, log
from nybble._server.tls import open_tls
from scripted_server import scripted_server
from serving import CHAT, COMPLETIONS, receive, serve, wait_until

LINE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (DEBUG|INFO|WARNING|ERROR|CRITICAL) .*")
PAGES, LENGTH = 40, 128
DASHBOARD_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
DASHBOARD_COUNTERS = ("prompt_tokens", "generation_tokens", "request_success")
DASHBOARD_HISTOGRAMS = (
    "e2e_request_latency_seconds",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    *(f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode")),
    "request_time_per_output_token_seconds",
    *(f"request_{kind}_tokens" for kind in ("prompt", "generation", "max_num_generation")),
)


@pytest.fixture(scope="module")
def real(pristine_chat_model, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(f"device: cpu\nmax_num_seqs: 1\nnum-gpu-blocks-override: {PAGES}\nseed: 1\nport: 1\n")
    line = (
        "--served-model-name tiny other --max_model_len 0.125K --dtype auto -tp 1 --trust-remote-code "
        "--enable-auto-tool-choice --reasoning-parser qwen3 --enable-chunked-prefill --async-scheduling "
        f"--language-model-only --no-enable-prefix-caching --config {config}"
    )
    with serve(pristine_chat_model, *line.split(), OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture
def lines(caplog):
    """Gives the log so far, as it is written."""
    gc.collect()  # Or what earlier tests dropped, such as a pending task, could be logged during this one.
    caplog.set_level(logging.INFO, log.logger.name)
    return lambda: "\n".join(map(log.LineFormatter().format, caplog.records)).splitlines()


def families(server):
    return list(text_string_to_metric_families(server.request("/metrics").body.decode()))


def totals(server):
    """By name, with any bucket's bound or reason for finishing after a space."""
    values = Counter()
    for name, labels, value, *_ in (sample for family in families(server) for sample in family.samples):
        part = labels.get("le") or labels.get("finished_reason", "")
        values[f"{name.removeprefix('vllm:')} {part}".strip()] = value
    return values


def test_a_seed_for_the_server_repeats_a_run_but_no_request(real, pristine_chat_model):
    def sample(server):
        body = {"prompt": ["Hi", "Hi"], "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
        choices = [choice for _ in range(2) for choice in server.json(COMPLETIONS, body)["choices"]]
        return [tuple(choice["token_ids"]) for choice in choices]

    options = ["--device", "cpu", "--max-num-seqs", 1, "--seed", 1, "--log-level", "WARNING"]
    first = sample(real)  # The first test of this module, so nothing has drawn a seed yet.
    assert len(set(first)) == 4
    with serve(pristine_chat_model, *options, OMP_NUM_THREADS="1") as again:
        assert sample(again) == first
        again.request("/nowhere")
        again.process.send_signal(signal.SIGTERM)
        assert again.process.wait(TIMEOUT_SECONDS) == 0
    (last,) = [line for line in again.log if LINE.match(line)]
    assert " WARNING GET /nowhere 404 " in last


def test_the_line_was_honoured(real):
    models = real.json("/v1/models")["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [
        ("tiny", LENGTH),
        ("other", LENGTH),
    ]
    assert f"The KV cache holds {16 * PAGES} tokens" in "".join(real.log)
    assert real.json("/version") == {"version": nybble.__version__}


def test_the_dashboard_has_its_metrics_and_the_docs_list_all(real):
    kinds = {family.name: family.type for family in families(real) if not family.name.endswith("_created")}
    wanted = {"gauge": DASHBOARD_GAUGES, "counter": DASHBOARD_COUNTERS, "histogram": DASHBOARD_HISTOGRAMS}
    for kind, names in wanted.items():
        assert [kinds.get(f"vllm:{name}") for name in names] == [kind] * len(names), names
    docs = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text("utf-8")
    assert [name for name in kinds if ":" in name and f"`{name}" not in docs] == []


def test_every_query_of_the_dashboard_resolves(real, shared_dir):
    path = shared_dir / "dashboards" / "vllm-grafana.json"
    if not path.exists():
        pytest.skip(f"there is no {path}, for vLLM's Grafana dashboard")
    panels = json.loads(path.read_text("utf-8"))["panels"]
    samples = [sample for family in families(real) for sample in family.samples]
    assert len(panels) == 13
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        selectors = re.findall(r"([\w:]+)\{(.*?)\}", query.replace("$model_name", "tiny"))
        assert selectors, query
        for name, matchers in selectors:
            labels = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            found = [one for one in samples if one.name == name and labels.items() <= one.labels.items()]
            assert found, query
            assert all(set(re.findall(r"by\((\w+)\)", query)) <= one.labels.keys() for one in found), query


def test_a_load_moves_each_metric_by_the_right_amount(real):
    before, began = totals(real), time.monotonic()
    real.json(COMPLETIONS, {"prompt": [5] * 15, "max_tokens": 30, "n": 2, "ignore_eos": True})
    real.json(COMPLETIONS, {"prompt": [5] * 3, "logit_bias": {7: 100}, "stop_token_ids": [7]})
    elapsed = time.monotonic() - began
    moved = totals(real)
    moved.subtract(before)
    expected = {
        "prompt_tokens_total": 33,
        "generation_tokens_total": 61,
        "request_success_total length": 2,
        "request_success_total stop": 1,
        "request_success_total abort": 0,
        "request_prompt_tokens_sum": 33,
        "request_prompt_tokens_bucket 10.0": 1,
        "request_prompt_tokens_bucket 20.0": 3,
        "request_generation_tokens_sum": 61,
        "request_generation_tokens_bucket 20.0": 1,
        "request_generation_tokens_bucket 50.0": 3,
        "request_max_num_generation_tokens_sum": 31,
        "request_max_num_generation_tokens_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 3,
        "time_to_first_token_seconds_count": 3,
        **{f"request_{phase}_time_seconds_count": 3 for phase in ("queue", "prefill", "decode", "inference")},
    }
    assert {name: moved[name] for name in expected} == expected
    queue, prefill, decode = (
        moved[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode")
    )
    first_token, whole = moved["time_to_first_token_seconds_sum"], moved["e2e_request_latency_seconds_sum"]
    assert min(queue, prefill) > 0
    assert queue + prefill < first_token
    assert whole < 2 * elapsed
    assert first_token + decode == pytest.approx(whole)
    assert moved["request_inference_time_seconds_sum"] == pytest.approx(prefill + decode)
    assert moved["inter_token_latency_seconds_sum"] == pytest.approx(decode)
    assert moved["request_time_per_output_token_seconds_sum"] == pytest.approx(decode / 29)


def test_gauges_follow_the_engine(real):
    def look_during_a_load():
        before = seen = totals(real)
        connection = real.send(
            COMPLETIONS, {"prompt": [5] * 40, "max_tokens": 80, "n": 8, "ignore_eos": True}
        )
        while not seen["nybble:kv_pages_in_use"] and (seen - before)["request_success_total length"] < 8:
            seen = totals(real)
        assert receive(connection).status == 200
        return before, seen

    # On a busy machine, a whole load may pass between two looks.
    looks = (look_during_a_load() for _ in range(50))
    before, seen = next(look for look in looks if look[1]["nybble:kv_pages_in_use"])
    assert seen["num_requests_running"] == 1
    assert seen["num_requests_waiting"] == 8 - (seen - before)["prompt_tokens_total"] / 40
    assert 3 <= seen["nybble:kv_pages_in_use"] <= 8
    assert seen["kv_cache_usage_perc"] == seen["nybble:kv_pages_in_use"] / PAGES
    wait_until(lambda: not any(totals(real)[name] for name in DASHBOARD_GAUGES))


def test_a_wait_for_a_place_counts_as_queueing(server):
    server.say("", reason=None)
    before, connection = totals(server), server.send(COMPLETIONS, {"prompt": "Hi"})
    server.wait_for_open(1)
    time.sleep(0.05)
    server.engine.send([0], "stop")  # It starts as this output is made.
    assert receive(connection).status == 200
    assert (totals(server) - before)["request_queue_time_seconds_sum"] >= 0.05


def test_each_output_after_the_first_counts_one_gap(server):
    server.say("abcdef", sizes=[2])
    before = totals(server)
    server.json(COMPLETIONS, {"prompt": "Hi"})
    moved = totals(server) - before
    assert moved["inter_token_latency_seconds_count"] == moved["inter_token_latency_seconds_bucket 75.0"] == 3


def test_a_request_gets_one_line_without_its_prompt_or_key(tokenizer_folder, lines):
    key = {"Authorization": "Bearer secret-key"}
    with scripted_server(tokenizer_folder, api_key="secret-key") as server:
        server.say("Yes")
        good = server.request(
            COMPLETIONS + "?key=secret", {"prompt": "secret"}, key | {"X-Request-Id": "a-1"}
        )
        bad = server.request(CHAT, {"messages": [{"role": "secret", "content": "secret"}]}, key)
        server.request(COMPLETIONS, {"prompt": "secret"}, {"Authorization": "Bearer secret-guess"})
        assert [server.request("/ping", method=method).status for method in ("GET", "POST")] == [200, 200]
        with socket.create_connection(("127.0.0.1", server.port)) as broken:
            broken.sendall(b"GET / HTTP/1.1\r\nAuthorization : secret\r\n\r\n")
            assert b" 400 " in broken.recv(100)
    assert good.headers["X-Request-Id"] == "a-1"
    expected = [
        r"INFO POST /v1/completions 200 [\d.]+s client=127.0.0.1 id=a-1 "
        "prompt_tokens=6 cached_tokens=0 output_tokens=4$",
        rf"WARNING POST /v1/chat/completions 400 .* id={bad.headers['X-Request-Id']} error=invalid_req",
        "WARNING POST /v1/completions 401 .* error=invalid_api_key$",
        "INFO GET /ping 200",
        "INFO POST /ping 200",
        "WARNING refused a request that is not valid HTTP",
    ]
    for pattern, line in zip(expected, lines(), strict=True):
        assert re.search(pattern, line)
        assert "secret" not in line


def test_a_stream_that_fails_or_is_left_says_so(server, lines):
    server.say("Yes", reason=None)
    left = server.send(COMPLETIONS, {"prompt": "Hi", "stream": True})
    server.wait_for_open(1)
    left.close()
    wait_until(lambda: any(" INFO POST /v1/completions 499 " in line for line in lines()))
    failing = server.send(COMPLETIONS, {"prompt": "Hi", "stream": True})
    server.wait_for_open(1)
    server.engine.send([], "error", "the output cannot be held: secret")
    assert receive(failing).status == 200
    wait_until(lambda: any(" ERROR POST /v1/completions 500 " in line for line in lines()))
    assert lines()[-2].endswith(" ERROR the output cannot be held")


def test_a_client_cannot_forge_a_line_or_a_field(server, lines):
    forged = "x 200 client=1.2.3.4"
    assert server.request("/health", headers={"X-Request-Id": forged}).headers["X-Request-Id"] == forged
    for unusable in ("a\x85b", "a\tb", "a" * 201):
        reply = server.request("/health", headers={"X-Request-Id": unusable})
        assert re.fullmatch("[0-9a-f]{24}", reply.headers["X-Request-Id"])
    server.request("/a%0A2026-01-01T00:00:00.000Z%20INFO%0D%1B%E2%80%A8%FF%20client=1")
    assert len(lines()) == 5
    for line in lines():
        assert LINE.fullmatch(line)
        assert line.isascii()
        assert line.isprintable()
        assert line.count("client=") == 1


def test_a_bug_is_logged_by_its_frames_and_not_its_message(server, lines, monkeypatch):
    monkeypatch.setattr(server.engine, "on_prompt", lambda prompt: {}[server.last_text])
    server.last_text = "secret"
    assert server.request(COMPLETIONS, {"prompt": "Hi"}).status == 500
    log.logger.warning("one\ntwo\u2028three")
    assert "  Traceback of KeyError:" in lines()
    assert all(LINE.fullmatch(line) or line.startswith("  ") for line in lines())
    assert "secret" not in "".join(lines())


@pytest.mark.parametrize("blocks", [True, False])
def test_a_full_pipe_holds_nothing_up_and_its_losses_are_counted(monkeypatch, blocks):
    monkeypatch.setattr(log, "_MOST_WAITING_BYTES", 200_000)
    reading, writing = os.pipe()
    os.set_blocking(writing, blocks)
    handler, text = log.BackgroundHandler(writing), b""
    for _ in range(100):
        handler.write_line("x" * 999)
    wait_until(lambda: not select.select([], [writing], [], 0)[1])
    for _ in range(900):
        handler.write_line("x" * 999)
    while not text.endswith(b"not being read\n"):
        text += os.read(reading, 1 << 20)
    *kept, last = text.decode().splitlines()
    assert set(kept) == {"x" * 999}
    assert len(kept) + int(re.search(r"WARNING (\d+) lines were dropped", last)[1]) == 1000
    assert len(kept) == 201
    handler.close()
    os.close(reading)
    os.close(writing)


def test_the_load_is_logged_while_there_is_any(tokenizer_folder, lines, monkeypatch):
    monkeypatch.setattr(load_log, "PERIOD_SECONDS", 0.01)
    now = Counter(prompt_tokens=100, cached_prompt_tokens=25, output_tokens=50, waiting=3, state_usage=0.5)
    assert load_log.describe_load(Counter(output_tokens=10), now, 2) == (
        "load prompt_tokens/s=50.0 output_tokens/s=20.0 running=0 waiting=3 kv_cache=50.0% "
        "prefix_hits=25.0% preemptions=0"
    )
    with scripted_server(tokenizer_folder) as server:
        looks = iter([Counter(), Counter(running=2), Counter(), Counter(), Counter(), Counter(waiting=1)])
        server.engine.statistics = lambda: next(looks, Counter())
        wait_until(lambda: len(lines()) >= 4)
    assert re.findall(r"running=(\d) waiting=(\d)", "".join(lines())) == [
        ("2", "0"),
        ("0", "0"),
        ("0", "1"),
        ("0", "0"),
    ]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl command to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    for name, lock in (("plain", "-nodes"), ("locked", "-passout pass:word")):
        command = (
            f"openssl {make} {lock} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def test_tls_serves_streams_and_outlasts_clients_that_do_not_speak_it(
    tokenizer_folder, certificates, lines, monkeypatch
):
    tls = open_tls(str(certificates / "plain.pem"), str(certificates / "plain.key"))
    with scripted_server(tokenizer_folder, tls=tls) as server:
        assert server.url.startswith("https://")
        with pytest.raises((OSError, http.client.HTTPException)):
            server.request("/health")
        wait_until(lambda: any("TLS handshake failed (HTTP_REQUEST)" in line for line in lines()))
        with monkeypatch.context() as patch:
            patch.setattr(limits, "READ_SECONDS", 0.01)
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as silent:
                assert silent.recv(1) == b""
        server.say("Yes")
        trust = ssl.create_default_context(cafile=certificates / "plain.pem")
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=trust)
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": "Hi" * 20_000, "stream": True}))
        assert "".join(event["choices"][0]["text"] for event in receive(connection).events()) == "Yes"


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        (None, "plain.key", "--ssl-keyfile needs --ssl-certfile"),
        ("plain.pem", "absent.key", "cannot read .*absent.key"),
        ("plain.pem", None, "its private key in .*plain.pem"),
        ("locked.pem", "plain.key", "KEY_VALUES_MISMATCH"),
        ("locked.pem", "locked.key", "locked.key is encrypted"),
    ],
)
def test_a_bad_certificate_is_refused_by_name(certificates, certificate, key, words):
    with pytest.raises(nybble.Error, match=words):
        open_tls(*(name and str(certificates / name) for name in (certificate, key)))
