"""Command lines and config files written for `vllm serve`. Each stops where the weights would load."""

import json
import shlex
import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import nybble
from nybble._cli import _app, serve
from reply_formats import write_format


class _Started(Exception):
    pass


@pytest.fixture
def start(monkeypatch, pristine_chat_model):
    """Gives what the server would have been made of. MODEL stands for a tiny one."""
    seen = SimpleNamespace()

    def watch(name, function):
        def watched(*arguments, **keywords):
            setattr(seen, name, arguments[0])
            return function(*arguments, **keywords)

        return watched

    def load(checkpoint, _):
        seen.checkpoint = checkpoint
        raise _Started

    def served_model(*arguments, real=serve.served_model, **keywords):
        seen.served = real(*arguments, **keywords)

    monkeypatch.setattr(serve, "engine_options", watch("given", serve.engine_options))
    monkeypatch.setattr(serve, "_api_keys", watch("keys", serve._api_keys))
    monkeypatch.setattr(serve, "served_model", served_model)
    monkeypatch.setattr(serve, "load_engine", load)

    def run(line):
        arguments = shlex.split(line.replace("MODEL", str(pristine_chat_model)))
        result = CliRunner().invoke(_app, ["serve", "--port", "0", "--device", "cpu", *arguments])
        if not isinstance(result.exception, _Started):
            raise (
                result.exception
                if isinstance(result.exception, nybble.Error)
                else nybble.Error(result.output)
            )
        return seen

    return run


def refusals(start, line):
    with pytest.raises(nybble.Error) as raised:
        start(line)
    return str(raised.value)


def test_the_line_of_nvidias_model_card_starts(start, shared_dir, published_folder):
    started = start(
        f"{shared_dir}/configs/nvidia--Qwen3.6-35B-A3B-NVFP4 --quantization modelopt --max-model-len 262144 "
        "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder "
        f"--load-format dummy --tokenizer {published_folder('qwen3.6')}"
    )
    assert (started.given["max_model_len"], started.given["quantize"]) == (262144, None)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("MODEL --served-model-name a b --dtype=auto", "ab"),
        ("--model MODEL --served_model_name a b --served-model-name c", "abc"),
        ("--served-model-name a MODEL", "a"),
        ("--trust-remote-code MODEL --served-model-name=a -tp 1", "a"),
        ("--served-model-name a b -- MODEL", "ab"),
    ],
)
def test_the_model_and_its_names_are_told_apart(start, pristine_chat_model, line, names):
    served = start(line).served
    assert (served.location, served.names) == (str(pristine_chat_model), list(names))


def test_the_model_is_never_taken_for_a_key(start):
    assert start("--api-key a MODEL").keys == ["a"]
    assert start("MODEL --api-key a b --api-key -c").keys == ["a", "b", "-c"]
    assert start("--served-model-name x y --api-key a b MODEL").keys == ["a", "b"]


@pytest.mark.parametrize("rest", ["--config FILE", "--model MODEL", "--port 0 MODEL"])
def test_a_key_is_never_taken_for_the_model(start, pristine_chat_model, tmp_path, rest):
    path = tmp_path / "serve.yaml"
    path.write_text(f"model: {json.dumps(str(pristine_chat_model))}")
    message = refusals(start, f"--api-key a secret {rest.replace('FILE', str(path))}")
    assert "--api-key: repeat it" in message and "secret" not in message


@pytest.mark.parametrize(
    ("text", "length"),
    [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("1M", 1 << 20), ("auto", None), ("-1", None)],
)
def test_lengths_mean_what_they_do_to_vllm(start, text, length):
    assert start(f"MODEL --max-model-len {text}").given["max_model_len"] == length


def test_other_spellings_reach_the_engine(start):
    given = start(
        "MODEL --no-enforce-eager --no-enable-prefix-caching --load-format safetensors "
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens=3"
    ).given
    assert [given[name] for name in ("enforce_eager", "enable_prefix_caching")] == [False, False]
    assert given["speculative_config"] == {"method": "ngram", "num_speculative_tokens": 3}


def test_fp8_quantises_a_plain_checkpoint(start):
    plain = start("MODEL").checkpoint
    assert start("MODEL -q fp8").checkpoint._model_options == plain._model_options | {"quantize": "fp8"}


def test_all_refusals_come_in_one_message_each_with_its_equivalent(start):
    message = refusals(
        start,
        "MODEL -pp 2 --dtype half --moe-backend marlin -O3 --no-enable-chunked-prefill --hf-token secret "
        "--max-model-length 5 --nonesuch secret --quantization modelopt --reasoning-parser openai_gptoss "
        """--tool-call-parser mistral --speculative-config '{"method": "medusa"}' --load-format gguf""",
    )
    expected = {
        "--pipeline-parallel-size": "use --tensor-parallel-size",
        "--dtype": "--activations",
        "--moe-backend": "--kernel moe=NAME",
        "--optimization-level": "--enforce-eager",
        "--no-enable-chunked-prefill": "--max-num-batched-tokens",
        "--hf-token": "HF_TOKEN",
        "--max-model-length": "did you mean --max-model-len?",
        "--nonesuch": "no such option",
        "--quantization modelopt": "is not quantised",
        "--reasoning-parser openai_gptoss": "qwen3",
        "--tool-call-parser mistral": "leave it out",
        "--speculative-config": "'ngram'",
        "--load-format gguf": "safetensors",
    }
    reasons = dict(line.strip().split(": ", 1) for line in message.splitlines()[1:])
    assert reasons.keys() == expected.keys()
    assert [flag for flag, words in expected.items() if words not in reasons[flag]] == []
    assert "secret" not in message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/no/such/folder -dp 2", "behind a router.*\n.*is not a folder"),
        ("--nonesuch MODEL", "--nonesuch: nybble has no such option"),
        ("MODEL --cudagraph-capture-sizes 1 2 -q awq", "sizes: nybble has no such option.*\n.*awq"),
        ("--lora-modules a=x b=y --model MODEL", "--lora-modules: nybble has no such option"),
        ("qwen3-30b-a3b --load-format dummy -q fp8", "in the dialect modelopt"),
        ("gpt-oss-20b --load-format dummy -q modelopt", "in the dialect mxfp4"),
        ("MODEL --dtype", "--dtype: it needs a value"),
        ("MODEL --max-model-len 1.5", "is not a length"),
        ("MODEL --model other", "extra argument"),
        ("MODEL --ssl-cert-reqs 2", "proxy"),
        ("MODEL --log-level loud", "--log-level must be one of"),
    ],
)
def test_a_mistake_is_named(start, line, words):
    with pytest.raises(nybble.Error, match=words):
        start(line)


@pytest.mark.parametrize(
    ("reply_format", "fitting", "other"),
    [
        ("coder", "qwen3_xml --reasoning-parser deepseek_r1", "openai"),
        ("harmony", "openai --reasoning-parser openai_gptoss", "hermes"),
        ("granite", "granite", "llama3_json"),
        ("llama", "llama3_json", "granite"),
    ],
)
def test_a_parser_must_be_one_for_the_models_format(start, tmp_path, reply_format, fitting, other):
    line = f"MODEL --tokenizer {write_format(tmp_path, reply_format)} --tool-call-parser"
    start(f"{line} {fitting}")
    assert fitting.split()[0] in refusals(start, f"{line} {other}")


def test_quantization_must_be_the_checkpoints(start, shared_dir, tmp_path):
    shutil.copy(shared_dir / "configs/openai--gpt-oss-20b/config.json", tmp_path)
    start(f"{tmp_path} --load-format dummy -q mxfp4")
    assert "in the dialect mxfp4" in refusals(start, f"{tmp_path} --load-format dummy -q fp8")


CONFIG = """# A café's server
model: {model}
served-model-name: [1.10, café]
api_key: 0123
max-model-len: 2k
max-num-seqs: 3
enforce-eager: true
enable-prefix-caching: false
trust-remote-code: yes
speculative-config:
  num_speculative_tokens: 2
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_way_to_the_line(start, pristine_chat_model, tmp_path, encoding, newline):
    path = tmp_path / "serve.yaml"
    path.write_text(CONFIG.format(model=json.dumps(str(pristine_chat_model))), encoding, newline=newline)
    started = start(f"--max-num-seqs 4 --config {path}")
    assert (started.served.names, started.keys) == (["1.10", "café"], ["0123"])
    names = ("max_model_len", "max_num_seqs", "enforce_eager", "enable_prefix_caching", "speculative_config")
    assert [started.given[name] for name in names] == [2000, 4, True, False, {"num_speculative_tokens": 2}]
    started = start(f"MODEL --config {path} --served-model-name b --no-enforce-eager")
    assert (started.served.names, started.given["enforce_eager"]) == (["b"], False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("api-key:", "gives api-key no value"),
        ("api-key: []", "gives api-key no value"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "sets max-num-seqs twice"),
        ("", "must hold lines such as"),
        ("- port", "must hold lines such as"),
        ("seed: 1\napi-key: secret: x", "not valid YAML: .* in line 2$"),
        ("api-key: *secret", "undefined alias in line 1$"),
        ("api-key: !secret!x", "undefined tag handle in line 1$"),
        ("enforce-eager: often", "true or false"),
        ("seed: [1, 2]", "takes one value"),
        ("config: other.yaml", "another config file"),
        ("data-parallel-size: 2\nenable-lora: true", "behind a router.*\n.*--enable-lora"),
    ],
)
def test_a_bad_config_file_is_refused(start, tmp_path, text, words):
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(nybble.Error, match=words):
        start(f"MODEL --config {tmp_path}/serve.yaml")
