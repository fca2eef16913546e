"""Speculative decoding through `LLM` and each command."""

import json
import re

import pytest

import nybble
from command_line import refusal, succeed
from serving import serve

CONFIG = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FLAG = ("--speculative-config", json.dumps(CONFIG))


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
        (CONFIG | {"num_speculative_tokens": "4"}, "must be an integer"),
        (CONFIG | {"num_speculative_tokens": 0}, "from 1 to 255"),
    ],
)
def test_a_bad_config_is_refused(pristine_chat_model, config, message):
    with pytest.raises(nybble.Error, match=message):
        nybble.LLM(pristine_chat_model, device="cpu", speculative_config=config)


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


def test_bench_decode_times_verify_steps(pristine_chat_model, fast_device):
    command = ("bench", "decode", pristine_chat_model, "--context", 32, "--device", fast_device)
    command += ("--max-tokens", 16)
    steps = json.loads(succeed(*command, "--num-speculative-tokens", "0,4", "--json").stdout)["verify_steps"]
    assert [step["draft_tokens"] for step in steps] == [0, 4]
    assert min(step["microseconds"] for step in steps) > 0
    assert "Verify 2" in succeed(*command, "--num-speculative-tokens", 2).stdout
    assert "at least 9" in refusal(*command, "--num-speculative-tokens", 8, "--max-tokens", 8)
