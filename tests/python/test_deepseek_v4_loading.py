"""What DeepSeek-V4's checkpoints may hold, what is refused, and the options that change its weights."""

import json

import numpy as np
import pytest
import torch

import nybble
from checkpoints import assert_agrees, load, position_errors, run_oracle
from checkpoints.deepseek_v4 import TOKENS, build_oracle, make_checkpoint
from command_line import refusal, succeed
from nybble import _core
from serving import serve
from text_files import write_byte_tokenizer, write_json

SHORT = TOKENS[:12]
TABLE = "layers.0.ffn.gate.tid2eid"

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nybble")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_checkpoint().write(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return make_checkpoint("deepseek").write(tmp_path_factory.mktemp("published"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"},
            "DeepseekV41ForCausalLM",
        ),
        ({"model_type": "deepseek_v41"}, 'model_type is "deepseek_v41", which does not go with'),
        ({"compress_ratios": [0, 2, 4]}, r"compress_ratios\[1\] is 2, .* supports 0, 4, 128"),
        ({"compress_ratios": [0, 4]}, "compress_ratios has 2 entries for 3 layers"),
        ({"compress_ratios": None}, "compress_ratios has 0 entries"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, "compressed_sparse_attention is 8"),
        ({"layer_types": ["full_attention"] * 3}, r'layer_types\[0\] is "full_attention"'),
        ({"mlp_layer_types": ["moe", "dense", "moe"]}, r'mlp_layer_types\[1\] is "dense"'),
        ({"hc_mult": 2}, "hc_mult is 2"),
        ({"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ({"n_shared_experts": 2}, "n_shared_experts is 2"),
        ({"n_group": 4}, "n_group is 4"),
        ({"norm_topk_prob": False}, "norm_topk_prob is false"),
        ({"num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"o_groups": 3}, "o_groups is 3, which does not divide"),
        ({"qk_rope_head_dim": 12}, "qk_rope_head_dim comes to 12"),
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor rotates 32"),
        ({"index_head_dim": 96}, "index_head_dim is 96"),
        ({"sliding_window": None}, "sliding_window is null"),
        ({"rope_scaling": {"type": "yarn", "attention_factor": 1.2}}, "attention_factor is 1.2"),
        ({"expert_dtype": "int4"}, 'expert_dtype is "int4"'),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_an_unsupported_setting_is_refused_by_name(published, tmp_path, changes, message):
    write_json(tmp_path / "config.json", json.loads((published / "config.json").read_text()) | changes)
    with pytest.raises(nybble.Error, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (TABLE, lambda table: table + 1, f"{TABLE} holds 8, which is not from 0 to 7"),
        (TABLE, lambda table: table - 1, f"{TABLE} holds -1"),
        (TABLE, lambda table: table.float(), "is F32, but must be I64 or I32"),
        ("layers.1.ffn.experts.5.w2.scale", None, "w2.weight is I8, .* with a `scale` beside it"),
        ("layers.1.attn.wo_a.scale", None, "wo_a.weight is FP8, but has neither"),
        ("layers.2.attn.indexer.compressor.ape", None, "indexer.compressor.ape is missing"),
        ("layers.0.attn.compressor.ape", lambda _: torch.ones(1), "compressor.ape has no place"),
        ("layers.3.attn_norm.weight", lambda _: torch.ones(1), "the checkpoint has more layers"),
        ("model.norm.weight", lambda _: torch.ones(128), "are two names for one tensor"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, name, change, message):
    checkpoint = make_checkpoint("deepseek")
    stored = checkpoint.tensors.pop(name, None)
    if change:
        checkpoint.tensors[name] = change(stored)
    with pytest.raises(nybble.Error, match=message):
        load(checkpoint.write(tmp_path))


def test_other_copies_of_the_release_give_the_same_logits(published, tmp_path):
    """With a narrower table, no expert_dtype, float32 scales for FP8, and Flash-0731's three draft blocks."""
    checkpoint = make_checkpoint("deepseek", compress_ratios=[0, 128, 4, 0, 0, 0], dspark_block_size=5)
    tensors = checkpoint.tensors
    del checkpoint.config["expert_dtype"]
    tensors[TABLE] = tensors[TABLE].int()
    tensors |= {
        name: tensors[name].float() for name in tensors if name.endswith(".scale") and ".attn." in name
    }
    tensors |= {f"mtp.{block}.main_proj.weight": torch.ones(2, 2) for block in range(3)}
    assert np.array_equal(load(checkpoint.write(tmp_path)).logits(SHORT), load(published).logits(SHORT))


def test_a_tied_head(tmp_path):
    checkpoint = make_checkpoint(tie_word_embeddings=True)
    del checkpoint.tensors["head.weight"], checkpoint.weights["head.weight"]
    expected = run_oracle(build_oracle(checkpoint.config, checkpoint.weights), tokens=SHORT)
    assert_agrees(
        load(checkpoint.write(tmp_path), kv_cache_dtype="bf16").logits(SHORT), expected, "reference"
    )


@pytest.mark.parametrize("cache", ["fp8_e5m2", "mxfp8", "nvfp4", "fp4_mx_block16"])
def test_other_kv_caches_are_refused(plain, cache):
    with pytest.raises(
        nybble.Error, match=f"kv_cache_dtype {cache} is not supported .* fp8_e4m3, .* or bf16"
    ):
        load(plain, kv_cache_dtype=cache)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_quantising_while_loading(plain, format):
    plan = nybble.plan(plain, "cpu", quantize=format)
    formats = {
        row["role"]: row["problem"].split()[0] for row in plan["operations"] if row["op"] in ("linear", "moe")
    }
    attention = dict.fromkeys(["query_and_row", "queries", "output_groups", "attention_output"], "fp8")
    assert formats == dict.fromkeys(formats, format) | attention | dict.fromkeys(
        ["compressors", "router", "head"], "bf16"
    )
    errors = position_errors(
        load(plain, "cpu", quantize=format).logits(SHORT), load(plain, "cpu").logits(SHORT)
    )
    assert 0.01 < np.median(errors) < (0.15 if format == "fp8" else 0.3)


def test_what_cannot_be_quantised_is_refused(plain, published, tmp_path):
    with pytest.raises(nybble.Error, match="every projection is already quantised"):
        load(published, quantize="nvfp4")
    assert "as it loads, with --quantize" in refusal("quantize", plain, tmp_path / "out", "--format", "mxfp4")
    assert not any(tmp_path.iterdir())


def test_generated_weights_stay_finite_and_varied_through_43_layers(published, tmp_path):
    config = json.loads((published / "config.json").read_text())
    config |= {"num_hidden_layers": 43, "compress_ratios": [0, 0, 4] + [128, 4] * 20, "num_hash_layers": 3}
    write_json(tmp_path / "config.json", config)
    logits = load(tmp_path, "cpu", load_format="dummy").logits(TOKENS[:24])
    assert 1 < logits.std() < 4
    assert len(set(logits.argmax(-1))) > 16


def test_bench_decode_takes_the_first_layers(published):
    flags = ("--device", "cpu", "--context", 140, "--max-tokens", 4, "--num-hidden-layers", 2, "--json")
    report = json.loads(succeed("bench", "decode", published, *flags).stdout)
    assert report["weight_bytes"] == nybble.plan(published, "cpu", num_hidden_layers=2)["weight_bytes"]
    assert report["weight_bytes"] < nybble.plan(published, "cpu")["weight_bytes"]
    assert not report["warnings"]
    for layers in (0, 4):
        with pytest.raises(nybble.Error, match=f"num_hidden_layers must be from 1 to 3, .* not {layers}"):
            _core.Model(published, num_hidden_layers=layers)


def test_serve_starts_with_its_defaults_and_the_published_context(published, tmp_path):
    config = json.loads((published / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"max_position_embeddings": 2**20, "vocab_size": 512})
    with serve(write_byte_tokenizer(tmp_path), "--device", "cpu", "--load-format", "dummy") as server:
        body = {"prompt": TOKENS, "max_tokens": 3, "ignore_eos": True}
        assert server.json("/v1/completions", body)["usage"]["completion_tokens"] == 3
