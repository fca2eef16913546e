"""Speculative decoding through `LLM` and each command."""

import json
import re

import pytest

import nybble
from checkpoints import make_checkpoint
from command_line import refusal, succeed
from drafters.eagle3 import TARGET_LAYERS, Eagle3
from mock_hub import MODEL_ID, hub_in_use
from serving import serve

CONFIG = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FLAG = ("--speculative-config", json.dumps(CONFIG))
HEAD = {"method": "eagle3", "num_speculative_tokens": 3}  # Generated weights need no "model".


def test_a_seeded_request_draws_the_same_tokens(pristine_chat_model):
    sampling = {"temperature": 1, "seed": 5, "max_tokens": 60, "logit_bias": {7: 100, 8: 100}}
    plain = nybble.LLM(pristine_chat_model, device="cpu")
    drafting = nybble.LLM(pristine_chat_model, device="cpu", speculative_config=CONFIG)
    assert drafting.generate([7, 8], **sampling) == plain.generate([7, 8], **sampling)
    statistics = drafting._generator.engine.statistics()
    assert 0 < sum(statistics["accepted_tokens"]) < statistics["draft_tokens"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (4, "must be a dict"),
        ({}, "needs num_speculative_tokens"),
        (CONFIG | {"method": "eagle"}, "must be 'ngram'"),
        (CONFIG | {"model": "small"}, "unknown key 'model'"),
        (HEAD, 'eagle3 needs a "model"'),
        (HEAD | {"model": "nowhere"}, "in speculative_config, 'nowhere', is not a folder"),
        (HEAD | {"draft_tensor_parallel_size": 2}, "must be 1, not 2: a drafter is split as its model is"),
        (HEAD | {"draft_tensor_parallel_size": 1}, 'eagle3 needs a "model"'),
        (HEAD | {"model": 7}, "model must be"),
        (HEAD | {"revision": "main"}, "needs a model"),
        (HEAD | {"prompt_lookup_min": 2}, "unknown key 'prompt_lookup_min'"),
        (HEAD | {"quantization": "awq"}, "must be 'auto' or 'none'"),
        (HEAD | {"adaptive": "no"}, "adaptive must be"),
        (HEAD | {"synthetic_acceptance_length": 2}, "unknown key 'synthetic_acceptance_length'"),
        (HEAD | {"method": "qwen3_next_mtp"}, "has no MTP head"),
        (CONFIG | {"num_speculative_tokens": "4"}, "must be an integer"),
        (CONFIG | {"num_speculative_tokens": 0}, "from 1 to 255"),
    ],
)
def test_a_bad_config_is_refused(pristine_chat_model, config, message):
    with pytest.raises(nybble.Error, match=message):
        nybble.LLM(pristine_chat_model, device="cpu", speculative_config=config)


def _logprobs(choice):
    return [token.logprob for token in choice.logprobs or []]


@pytest.fixture(scope="module")
def with_and_without_a_head(pristine_chat_model):
    configs = (HEAD | {"adaptive": False}, None)
    return [
        nybble.LLM(pristine_chat_model, "cpu", load_format="dummy", speculative_config=config)
        for config in configs
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 200, "top_p": 0.95, "logprobs": 2},
        {"stop": list("aeiou"), "min_tokens": 9},
        {"n": 3, "max_tokens": 20},
        {"repetition_penalty": 2, "frequency_penalty": 1, "bad_words": ["ab"]},
        {"structured_outputs": {"regex": "[ -~]{40}"}},
    ],
)
def test_a_head_changes_no_seeded_reply(with_and_without_a_head, settings):
    """So hot that a random head is often right, since its drafts share the model's noise."""
    drafting, plain = with_and_without_a_head
    before = drafting._generator.engine.statistics()
    sampling = {"temperature": 4, "seed": 2, "max_tokens": 60, **settings}
    replies = [llm.generate(["Hello", "Why?"], **sampling) for llm in (drafting, plain)]
    choices = [[choice for reply in each for choice in reply.outputs] for each in replies]
    for actual, expected in zip(*choices, strict=True):
        assert (actual.text, actual.token_ids) == (expected.text, expected.token_ids)
        assert actual.finish_reason == expected.finish_reason
        assert _logprobs(actual) == pytest.approx(_logprobs(expected), abs=1e-3)
    after = drafting._generator.engine.statistics()
    accepted = sum(after["accepted_tokens"]) - sum(before["accepted_tokens"])
    assert 0 < accepted < after["draft_tokens"] - before["draft_tokens"]


def test_a_head_comes_from_the_hub_and_a_plan_needs_only_its_config(tmp_path, monkeypatch):
    target = make_checkpoint("qwen3", num_hidden_layers=TARGET_LAYERS)
    folder = target.write(tmp_path / "target")
    head = Eagle3(target).checkpoint("speculators").write(tmp_path / "head")
    flag = ("--speculative-config", json.dumps({"model": MODEL_ID, "num_speculative_tokens": 2}))
    with hub_in_use(head, tmp_path, monkeypatch) as hub:
        succeed("plan", folder, *flag)
        assert hub.downloads == ["config.json"]
        succeed("bench", "decode", folder, "--device", "cpu", "--context", 4, *flag)
        assert hub.downloads == ["config.json", "model.safetensors"]


def test_a_plan_counts_the_head():
    plain = nybble.plan("gpt-oss-20b", "h100")
    drafting = nybble.plan("gpt-oss-20b", "h100", speculative_config=HEAD)
    assert {"drafter_accept", "drafter_qkv", "drafter_head"} < {
        entry["role"] for entry in drafting["operations"]
    }
    assert drafting["weight_bytes"] > plain["weight_bytes"]
    assert 12 * drafting["kv_bytes_per_token"] == 13 * plain["kv_bytes_per_token"]
    assert drafting["bytes_per_decoded_token"] == plain["bytes_per_decoded_token"]


def test_run_writes_the_same_text_and_reports_acceptance(pristine_chat_model):
    command = ("run", pristine_chat_model, "--device", "cpu", "-p", "la la la", "--max-tokens", 40)
    drafted = succeed(*command, "--temperature", 0, *FLAG)
    assert drafted.stdout == succeed(*command, "--temperature", 0).stdout
    assert re.search(r"accepted \d+ of [1-9]\d* drafted", drafted.stderr)
    assert "JSON object" in refusal(*command, "--speculative-config", "4")


def test_serve_counts_accepted_tokens(pristine_chat_model):
    with serve(pristine_chat_model, "--device", "cpu", *FLAG) as server:
        body = {"prompt": [7, 7], "max_tokens": 8, "logit_bias": {"7": 100}}
        assert server.json("/v1/completions", body)["usage"]["completion_tokens"] == 8
        names = ["drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"]
        assert [server.metric(f"vllm:spec_decode_num_{name}_total") for name in names] == [2, 5, 5, 5]


def test_serve_drafts_with_a_head(pristine_chat_model, with_and_without_a_head):
    sampling = {"temperature": 2, "seed": 2, "max_tokens": 40, "ignore_eos": True}
    prompt = list(range(40))
    expected = with_and_without_a_head[1].generate(prompt, **sampling).text
    head = ("--speculative-config", json.dumps(HEAD | {"adaptive": False}))
    with serve(pristine_chat_model, "--device", "cpu", "--load-format", "dummy", *head) as server:
        body = {"prompt": prompt, **sampling}
        events = server.stream("/v1/completions", body)
        assert "".join(event["choices"][0]["text"] for event in events) == expected
        again = server.json("/v1/completions", body)
        assert again["choices"][0]["text"] == expected
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_bench_decode_times_verify_steps(pristine_chat_model, fast_device):
    command = ("bench", "decode", pristine_chat_model, "--context", 32, "--device", fast_device)
    command += ("--max-tokens", 16)
    steps = json.loads(succeed(*command, "--num-speculative-tokens", "0,4", "--json").stdout)["verify_steps"]
    assert [step["draft_tokens"] for step in steps] == [0, 4]
    assert min(step["microseconds"] for step in steps) > 0
    assert "Verify 2" in succeed(*command, "--num-speculative-tokens", 2).stdout
    assert "at least 9" in refusal(*command, "--num-speculative-tokens", 8, "--max-tokens", 8)


def test_bench_decode_forces_an_acceptance_length(pristine_chat_model, fast_device):
    command = ("bench", "decode", pristine_chat_model, "--load-format", "dummy", "--device", fast_device)
    command += ("--context", 8, "--max-tokens", 60, "--streams", 2, "--acceptance-length")
    head = ("--speculative-config", json.dumps(HEAD))
    whole, adaptive = json.loads(succeed(*command, 2.5, *head, "--json").stdout)["drafting"]
    assert (whole["adaptive"], adaptive["adaptive"]) == (False, True)
    assert (whole["draft_length"], whole["acceptance_length"]) == pytest.approx((3, 2.5), abs=0.1)
    never_right = succeed(*command, 1, *head).stdout
    assert re.search(r"Adaptive drafts .* verifies 0\.\d\d tokens and gives 1\.00", never_right)
    assert "from 1 to 4, not 4.5" in refusal(*command, 4.5, *head)
    assert "needs a drafter" in refusal(*command, 2)
