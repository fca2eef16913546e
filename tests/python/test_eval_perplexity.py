"""`nybble eval perplexity`. Run pytest with -rP to see a trained model's figures beside transformers'."""

import json
import math
import shutil
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import nybble
import real_models
from checkpoints import make_byte_checkpoint
from command_line import refusal, succeed
from nybble._eval import intervals
from nybble._eval.model import LocalModel, ModelSettings
from nybble._eval.perplexity import evaluate, score
from text_files import write_byte_tokenizer, write_sentencepiece_tokenizer

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs 12 miles home. " * 50


@pytest.fixture
def command(chat_model, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = ("--num-passages", 5, "--passage-tokens", 40)
    return ("eval", "perplexity", chat_model, "--device", "cpu", "--data", tmp_path / "text.txt", *sizes)


def report_of(*command, **environment):
    return json.loads(succeed(*command, "--json", **environment).stdout)


def passages_by_transformers(folder, text, count, length):
    # From the file as it is written, which AutoTokenizer does not follow for SmolLM2's digits.
    tokens = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).encode(text)
    return torch.tensor(tokens[: count * length]).view(count, length)


def open_model(folder):
    return LocalModel(ModelSettings(model=str(folder), device="cpu"))


def test_the_figures_are_torchs(command, chat_model, tmp_path):
    (tmp_path / "scratch").mkdir()
    report = report_of(*command, "--quantize", "nvfp4", TMPDIR=str(tmp_path / "scratch"))
    assert not list((tmp_path / "scratch").iterdir())

    passages = passages_by_transformers(chat_model, TEXT, 5, 40)
    actual, expected = (
        torch.cat([torch.from_numpy(llm.logits(passage))[:-1] for passage in passages]).double()
        for llm in (nybble.LLM(chat_model, "cpu", "nvfp4"), nybble.LLM(chat_model, "cpu"))
    )
    ours, theirs = (
        torch.nn.functional.cross_entropy(logits, passages[:, 1:].flatten()).exp()
        for logits in (actual, expected)
    )
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    figures = {
        "perplexity": ours,
        "reference_perplexity": theirs,
        "perplexity_ratio": ours / theirs,
        "kl_divergence": torch.kl_div(actual.log_softmax(1), expected.softmax(1)).sum(1).mean(),
        "same_top_token": (actual.argmax(1) == expected.argmax(1)).double().mean(),
        "median_logit_error": errors.quantile(0.5),
        "p90_logit_error": errors.quantile(0.9),
    }
    for name, value in figures.items():
        assert report[name] == pytest.approx(value.item(), rel=1e-5), name
    low, high = report["kl_divergence_interval"]
    assert 0 < low < report["kl_divergence"] < high
    assert (report["predicted_tokens"], report["reference"]["weight_formats"]) == (195, ["bf16"])


def test_when_there_is_a_reference(command, chat_model):
    assert "KL" not in succeed(*command).stdout
    assert "KL" not in succeed(*command, "--quantize", "fp8", "--no-reference").stdout
    assert report_of(*command, "--kv-cache-dtype", "fp8_e5m2")["kl_divergence"] > 0
    assert (
        "KL divergence, nats  0 (95% interval 0 to 0)" in succeed(*command, "--reference", chat_model).stdout
    )
    assert "asks for a reference" in refusal(*command, "--no-reference", "--reference", chat_model)


def test_a_reference_is_split_as_the_model_is():
    split = {"tensor_parallel_size": 4, "enable_expert_parallel": True}
    settings = ModelSettings("model", quantize="nvfp4", **split)
    assert settings.as_stored().options == settings.as_stored("another").options == split


def test_a_reference_offloads_only_if_it_has_experts(command, chat_model, tmp_path):
    model = LocalModel(ModelSettings(str(chat_model), device="cpu", offload_experts=True))
    assert model.open_reference(str(chat_model)).describe(8)["offload_experts"]
    dense = write_byte_tokenizer(make_byte_checkpoint("qwen3").write(tmp_path / "dense"))
    report = report_of(*command, "--offload-experts", "--reference", dense)
    assert (report["offload_experts"], report["reference"]["offload_experts"]) == (True, False)


def test_a_quantised_reference_is_pointed_out(command, chat_model, tmp_path):
    succeed("quantize", chat_model, tmp_path / "saved", "--format", "mxfp4")
    assert "has bf16 and fp8 and mxfp4 weights" in succeed(*command, "--reference", tmp_path / "saved").stderr


def test_kept_logits_are_reused_only_for_the_same_work(command, chat_model, tmp_path):
    kept = tmp_path / "logits.npz"
    command = (*command, "--quantize", "mxfp4", "--reference-logits", kept)
    first, written = report_of(*command), kept.stat().st_mtime_ns
    assert report_of(*command) == first
    respelled = [f"{chat_model}/" if argument == chat_model else argument for argument in command]
    assert report_of(*respelled)["kl_divergence"] == first["kl_divergence"]
    assert kept.stat().st_mtime_ns == written
    assert "other passages" in refusal(*command, "--passage-tokens", 30)
    assert "another model" in refusal(*command, "--reference", shutil.copytree(chat_model, tmp_path / "copy"))
    next(chat_model.glob("*.safetensors")).touch()
    assert "earlier state" in refusal(*command)
    kept.write_bytes(kept.read_bytes()[:-100])
    assert "is damaged" in refusal(*command)


def test_kept_logits_of_format_version_1_are_reused(command, tmp_path):
    kept, older = tmp_path / "logits.npz", tmp_path / "older.npz"
    command = (*command, "--quantize", "mxfp4", "--reference-logits")
    expected = report_of(*command, kept)
    fields = "model revision device gpu_memory_utilization quantize quantize_head activations"
    fields += " kv_cache_dtype kernels backend weight_formats precisions"
    with zipfile.ZipFile(kept) as source, zipfile.ZipFile(older, "w") as target:
        header = json.loads(source.read("header.json"))
        header["model and device"] = {name: header["model and device"][name] for name in fields.split()}
        for name in source.namelist():
            target.writestr(name, json.dumps(header) if name == "header.json" else source.read(name))
    assert report_of(*command, older) == expected


def test_a_terminated_run_leaves_no_file(command, tmp_path):
    script = (
        "import numpy, signal, nybble._cli\n"
        "numpy.lib.format.write_array = lambda *arguments: signal.raise_signal(signal.SIGTERM)\n"
        "nybble._cli.main()"
    )
    arguments = map(str, (*command, "--reference-logits", tmp_path / "logits.npz"))
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=False)
    assert result.returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("logits.npz*"))


def test_an_interrupted_reference_leaves_no_file(chat_model, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(np.lib.format, "write_array", interrupt)
    model, kept = open_model(chat_model), tmp_path / "logits.npz"
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, TEXT, count=1, length=8, reference=model, reference_file=kept)
    assert not list(tmp_path.glob("logits.npz*"))


def test_logits_that_the_disk_cannot_hold_are_refused(chat_model, monkeypatch):
    usage = shutil.disk_usage(chat_model)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    model = open_model(chat_model)
    with pytest.raises(nybble.Error, match="has 100 B free"):
        evaluate(model, TEXT, count=1, length=8, reference=model, reference_file=None)


def test_memory_does_not_hold_every_passages_logits(chat_model):
    model, count, length = open_model(chat_model), 60, 64
    tracemalloc.start()
    try:
        evaluate(model, TEXT, count=count, length=length, reference=model, reference_file=None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count * length * model.vocabulary * 4 / 2


def test_a_reference_must_tokenise_alike(command, chat_model, tmp_path):
    other = write_sentencepiece_tokenizer(shutil.copytree(chat_model, tmp_path / "other"))
    assert "tokenise the text differently" in refusal(*command, "--reference", other)


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(nybble.Error, match="not finite"):
        score([0, 1], np.full((2, 2), np.nan, np.float32), None)


def test_the_bootstrap_agrees_with_theory():
    samples = np.random.default_rng(1).normal(size=400)
    margin = 1.96 * samples.std() / 20
    expected = [samples.mean() - margin, samples.mean() + margin]
    assert intervals.of_mean(samples) == pytest.approx(expected, abs=margin / 20)
    assert intervals.of_mean(samples[:4]) is None


@pytest.mark.parametrize("name", real_models.MODELS)
def test_a_trained_models_perplexity_is_transformers_within_one_percent(name, shared_dir):
    path = shared_dir / "gsm8k" / "test.jsonl"
    if not path.exists():
        pytest.skip("NYBBLE_SHARED_DIR has no gsm8k folder")
    folder = real_models.download(name)
    report = report_of("eval", "perplexity", folder, "--device", "cpu", "--data", path, "--num-passages", 2)
    rows = map(json.loads, path.read_text().splitlines()[:20])
    text = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows)
    passages = passages_by_transformers(folder, text, 2, 512)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = math.exp(oracle(passages, labels=passages).loss)
    print(f"nybble {report['perplexity']:.4f}, transformers {expected:.4f}")
    assert report["perplexity"] == pytest.approx(expected, rel=0.01)
