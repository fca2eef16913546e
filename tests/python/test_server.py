"""`nybble serve` as a process, with the real engine and a tiny model."""

import signal
import socket
import subprocess
import sys

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nybble
from command_line import TIMEOUT_SECONDS, refusal
from serving import receive, serve, wait_until
from text_files import TEMPLATE, write_byte_tokenizer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
NAME = 'tiny/"model"\n'  # Must survive JSON and Prometheus labels.


@pytest.fixture(scope="module")
def server(pristine_chat_model):
    names = ["--served-model-name", NAME, "--served-model-name", "owner/alias"]
    with serve(pristine_chat_model, "--device", "cpu", *names) as server:
        yield server


@pytest.fixture(scope="module")
def llm(pristine_chat_model):
    return nybble.LLM(pristine_chat_model, device="cpu")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_every_route_generates_what_the_library_does(server, llm):
    plain, chat = llm.generate("Héllo", **GREEDY), llm.chat(HELLO, **GREEDY)
    for prompt in "Héllo", plain.prompt_token_ids:
        choice = server.json(COMPLETIONS, {"prompt": prompt, "return_token_ids": True, **GREEDY})["choices"][
            0
        ]
        assert (choice["text"], choice["token_ids"]) == (plain.text, plain.token_ids)
    params = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    result = server.json("/generate", {"input_ids": plain.prompt_token_ids, "sampling_params": params})
    assert (result["text"], result["meta_info"]["finish_reason"]["type"]) == (plain.text, "length")
    assert server.json(CHAT, {"messages": HELLO, **GREEDY})["choices"][0]["message"]["content"] == chat.text
    response = server.json(
        "/v1/responses", {"input": HELLO, "max_output_tokens": 12, "temperature": 0, "ignore_eos": True}
    )
    assert response["output"][0]["content"][0]["text"] == chat.text


@pytest.mark.parametrize("seed", range(3))
def test_choices_differ_repeat_and_stream_alike(client, seed):
    request = {"model": "owner/alias", "prompt": ["One", "Two!"], "n": 3, "seed": seed, "max_tokens": 40}
    request |= {"temperature": 2, "extra_body": {"ignore_eos": True}}
    whole = client.completions.create(**request)
    streamed = [""] * 6
    for chunk in client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed
    assert len(set(streamed)) == 6
    assert (whole.model, whole.usage.prompt_tokens, whole.usage.completion_tokens) == (NAME, 7, 240)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_lm_eval_reads_it(client, llm, max_tokens):
    start = llm.generate("Héllo", **GREEDY | {"max_tokens": 3})
    prompt = start.prompt_token_ids + start.token_ids
    choice = client.completions.create(
        model=NAME, prompt=[prompt], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    ).choices[0]
    scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert len(scores) == len(tops) == len(choice.logprobs.tokens) == len(prompt) + max_tokens
    assert (scores[0], tops[0], choice.text[:5]) == (None, None, "Héllo")
    assert choice.logprobs.tokens[:4] == ["H", "bytes:\\xc3", "bytes:\\xa9", "l"]
    assert choice.logprobs.text_offset[:4] == [0, 1, 1, 2]
    expected = log_softmax(llm.logits(prompt))[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(scores[1 : len(prompt)], expected, atol=0.05)
    is_greedy = [score == max(top.values()) for score, top in zip(scores[1:], tops[1:], strict=True)]
    assert all(is_greedy[len(start.prompt_token_ids) - 1 :])
    assert not all(is_greedy)


def test_logprobs_agree_between_routes_and_end_with_the_text(server):
    prompt = server.json("/tokenize", {"messages": HELLO})["tokens"]
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, **GREEDY}
    entries = server.json(CHAT, chat)["choices"][0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [3] * 12
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)
    expected = pytest.approx([entry["logprob"] for entry in entries], abs=0.05)

    parts = [chunk["choices"][0].get("logprobs") for chunk in server.stream(CHAT, chat)]
    assert [entry["logprob"] for part in parts if part for entry in part["content"]] == expected
    chunks = server.stream(COMPLETIONS, {"prompt": prompt, "logprobs": 0, **GREEDY})
    assert [
        score for chunk in chunks for score in chunk["choices"][0]["logprobs"]["token_logprobs"]
    ] == expected
    params = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    body = {"input_ids": [prompt], "sampling_params": params, "return_logprob": True, "logprob_start_len": 2}
    meta = server.json("/generate", body)[0]["meta_info"]
    assert [score for score, _, _ in meta["output_token_logprobs"]] == expected
    assert [token for _, token, _ in meta["input_token_logprobs"]] == prompt[2:]

    [letter] = server.json("/tokenize", {"prompt": "a"})["tokens"]
    forced = {"prompt": "Hi", "logit_bias": {letter: 100}, "stop": "aaa", "logprobs": 0, "max_tokens": 50}
    reply = server.json(COMPLETIONS, forced)
    assert (reply["choices"][0]["text"], reply["choices"][0]["logprobs"]["tokens"]) == ("", ["a"] * 3)
    assert reply["usage"]["completion_tokens"] == 3


def test_the_end_of_a_turn_stops_a_chat_unless_it_is_ignored(server):
    [end] = server.json("/tokenize", {"prompt": server.json("/tokenizer_info")["eos_token"]})["tokens"]
    body = {"messages": HELLO, "logit_bias": {end: 100}, "max_tokens": 4}
    for ignore_eos, reason, tokens in (False, "stop", 1), (True, "length", 4):
        reply = server.json(CHAT, body | {"ignore_eos": ignore_eos})
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (reason, tokens)


def test_too_many_tokens_are_cut_to_the_context_and_bad_ids_refused(server):
    limit = server.json("/v1/models")["data"][0]["max_model_len"]
    body = {"prompt": [5] * (limit - 2), "max_tokens": 2**40, "ignore_eos": True}
    assert server.json(COMPLETIONS, body)["usage"]["total_tokens"] == limit
    for fields in {"prompt": [[1], [10**6]]}, {"prompt": "a", "logit_bias": {10**6: 1}}:
        reply = server.request(COMPLETIONS, fields)
        assert (reply.status, "1000000" in reply.error()["message"]) == (400, True)


def test_usage_shows_prefix_hits_until_the_cache_is_reset(server):
    def cached_tokens():
        usage = server.json(COMPLETIONS, {"prompt": "Shared start " * 3, "max_tokens": 1})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    server.json("/reset_prefix_cache", {})
    assert cached_tokens() == 0


def test_the_server_describes_itself(server, client, pristine_chat_model):
    assert [(model.id, model.root) for model in client.models.list()] == [
        (name, str(pristine_chat_model)) for name in (NAME, "owner/alias")
    ]
    assert client.models.retrieve("owner/alias").id == "owner/alias"
    assert server.json("/model_info")["tokenizer_path"] == str(pristine_chat_model)
    assert server.json("/tokenizer_info")["chat_template"] == TEMPLATE
    assert "moe" in {operation["op"] for operation in server.json("/plan")["operations"]}
    for text in "é😀<|stop|>", "long é" * 1000:
        tokens = server.json("/tokenize", {"prompt": text})["tokens"]
        assert server.json("/detokenize", {"tokens": tokens})["prompt"] == text


def test_metrics_count_requests_and_pages_come_back(server):
    names = ["vllm:request_success_total", "vllm:request_generation_tokens_sum", "nybble:http_errors_total"]
    server.request("/unknown")
    before = [server.metric(name) for name in names]
    server.json(COMPLETIONS, {"prompt": "Hi", "n": 2, **GREEDY})
    server.request(COMPLETIONS, b"{")
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [2, 24, 1]
    wait_until(lambda: server.metric("nybble:kv_pages_in_use") == 0)
    families = text_string_to_metric_families(server.request("/metrics").body.decode())
    [running] = [family.samples[0] for family in families if family.name == "vllm:num_requests_running"]
    assert running.labels == {"model_name": NAME}


def test_generated_weights_with_another_tokenizer_and_template_drain_at_sigterm(chat_model, tmp_path):
    (chat_model / "tokenizer.json").unlink()
    template = tmp_path / "template.jinja"
    template.write_text("Say {{ messages[0].content }}")
    flags = [
        "--load-format",
        "dummy",
        "--tokenizer",
        write_byte_tokenizer(tmp_path),
        "--chat-template",
        template,
    ]
    with serve(chat_model, "--device", "cpu", "--max-num-seqs", 1, *flags, NYBBLE_API_KEY="key") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.request("/v1/models").status == 401
        body = {
            "messages": HELLO,
            "n": 8,
            "stream": True,
            "stream_options": {"include_usage": True},
            **GREEDY,
        }
        connection = server.send(CHAT, body, {"Authorization": "Bearer key"})
        assert connection.sock.recv(1, socket.MSG_PEEK)
        server.process.send_signal(signal.SIGTERM)
        usage = receive(connection).events()[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len("Say Hello"), 8 * 12)
        assert server.process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "TAKEN"], "cannot listen on 127.0.0.1"),
        (["--tokenizer", "/no/such/folder"], "tokenizer.json"),
        (["--chat-template", "{% for %}"], "--chat-template is not valid"),
        (["--api-key", ""], "--api-key"),
        (["--kv-cache-dtype", "int3"], "bf16"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(server, pristine_chat_model, flags, words):
    flags = [server.port if flag == "TAKEN" else flag for flag in flags]
    message = refusal("serve", pristine_chat_model, "--port", 0, *flags)
    assert words in message
    assert "Loaded" not in message


def test_other_commands_do_not_import_the_server():
    code = "import sys, nybble._cli; print({'aiohttp', 'uvloop', 'prometheus_client'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
