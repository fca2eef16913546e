"""What `nybble quantize` writes, as nybble, compressed-tensors and transformers read it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints import FAMILIES, TOKENS, assert_agrees, load, make_checkpoint, run_oracle
from checkpoints.families import as_in_transformers, is_projection
from nybble._export.checkpoint import save_quantized

FORMATS = ["nvfp4", "mxfp4", "fp8"]
# For normal weights. Without the search for block scales, FP4 gives 0.095 and 0.115.
WEIGHT_ERRORS = {"nvfp4": 0.083, "mxfp4": 0.1135, "fp8": 0.027}

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:nybble", "ignore:no tokenizer.json", "ignore:transformers 5.17 misreads"
)


def export(checkpoint, folder, format, max_shard_bytes=200_000):
    source, output = checkpoint.write(folder / "plain", shards=2), folder / "quantized"
    save_quantized(
        str(source),
        str(output),
        format,
        revision=None,
        overwrite=False,
        max_shard_bytes=max_shard_bytes,
        progress=lambda done, total: None,
    )
    return source, output


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_logits(source, output, format, device="reference"):
    expected = load(source, device, quantize=format).logits(TOKENS)
    np.testing.assert_array_equal(load(output, device).logits(TOKENS), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_loads_as_quantize_does(tmp_path, fast_device, family, format):
    assert_same_logits(*export(make_checkpoint(family), tmp_path, format), format, fast_device)


@pytest.mark.parametrize(
    ("family", "dialect", "changes"),
    [
        ("qwen3", "fp16", {}),
        ("gpt_oss", "fp32", {}),
        ("qwen3_moe", "bf16", {"mlp_only_layers": [0]}),
        ("llama", "bf16", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ],
)
def test_other_types_and_layers(tmp_path, family, dialect, changes):
    assert_same_logits(*export(make_checkpoint(family, dialect, **changes), tmp_path, "nvfp4"), "nvfp4")


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_experts_as_transformers_fuses_them(tmp_path, family):
    checkpoint = make_checkpoint(family)
    checkpoint.tensors = as_in_transformers(family, checkpoint.weights)
    assert any(name.endswith("experts.gate_up_proj") for name in checkpoint.tensors)
    assert_same_logits(*export(checkpoint, tmp_path, "nvfp4"), "nvfp4")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_compressed_tensors_reads_the_same_weights(tmp_path, family, format):
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert")
    checkpoint = make_checkpoint(family)
    _, output = export(checkpoint, tmp_path, format)
    reader = converters.CompressedTensorsDequantizer(output, dtype=torch.float32)
    tensors = reader.validate(stored_tensors(output))

    names = list(filter(is_projection, checkpoint.weights))
    read, plain = (
        torch.cat([held[name].flatten() for name in names]) for held in (tensors, checkpoint.weights)
    )
    assert 0.01 < (read - plain).norm() / plain.norm() < WEIGHT_ERRORS[format]
    # The reference's tolerance is fine enough to show a mere rounding of the weights to bf16.
    checkpoint.weights |= {name: tensors[name] for name in names}
    assert_agrees(load(output).logits(TOKENS), checkpoint.expected_logits(), "reference")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dialect", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")]
)
def test_transformers_loads_a_dense_model(tmp_path, format, dialect, dtype):
    pytest.importorskip("compressed_tensors")
    checkpoint = make_checkpoint("llama", dialect)
    checkpoint.config["dtype"] = dtype
    _, output = export(checkpoint, tmp_path, format)
    model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    assert model(torch.tensor([TOKENS])).logits.isfinite().all()  # in the type that it loaded as
    assert_agrees(run_oracle(model), load(output).logits(TOKENS), "cpu")


def test_what_the_output_is_not_fit_for_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning) as caught:
        export(make_checkpoint("granitemoe", "bf16"), tmp_path, "fp8")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "no tokenizer.json" in messages
    assert "misreads these experts" in messages


def test_projections_that_engines_fuse_share_a_global_scale(tmp_path):
    _, output = export(make_checkpoint("qwen3_moe", gate_to_up=10.0), tmp_path, "nvfp4")
    tensors = stored_tensors(output)

    def scales(*modules):
        return {tensors[f"model.layers.1.{module}_proj.weight_global_scale"].item() for module in modules}

    assert len(scales("self_attn.q", "self_attn.k", "self_attn.v")) == 1
    assert len(scales("mlp.experts.5.gate", "mlp.experts.5.up")) == 1
    assert len(scales("mlp.experts.5.gate", "mlp.experts.5.down")) == 2


def test_shards_keep_to_their_size_and_match_the_index(tmp_path):
    _, output = export(make_checkpoint("qwen3_moe"), tmp_path, "nvfp4")
    shards = {path.name: load_file(path) for path in output.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(sizes) > 2
    assert max(sizes) <= 200_000
    assert json.loads((output / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }


def test_other_tensors_are_copied_unchanged(tmp_path):
    checkpoint = make_checkpoint("qwen3_moe", "fp16")
    # Several pieces long, and odd in size, which could leave the tensors after it unaligned.
    checkpoint.tensors["draft.weight"] = torch.randint(256, (3, 3_000_001), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="draft.weight is not used"):
        _, output = export(checkpoint, tmp_path, "fp8", max_shard_bytes=10**9)
    tensors = load_file(output / "model.safetensors")
    for name, tensor in checkpoint.tensors.items():
        if not is_projection(name):
            torch.testing.assert_close(tensors[name], tensor, rtol=0, atol=0)
    assert "draft" in json.loads((output / "config.json").read_text())["quantization_config"]["ignore"]
