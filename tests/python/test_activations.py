"""Which layers quantise their activations: by default, as the checkpoint and the GPU say; else as asked."""

import numpy as np
import pytest
import torch

import nybble
from checkpoints import TOKENS, load, make_checkpoint, position_errors
from text_files import write_json

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32, "num_experts_per_tok": 8}
BF16 = {"bf16 x bf16"}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


def compressed(format, inputs):
    group = {"targets": ["Linear"], "weights": {"type": "float"}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.fixture
def products(tmp_path):
    """The operands of the experts' kernels, over all token counts."""
    config = make_checkpoint("qwen3_moe").config | SIZES

    def of(scheme, gpu, **options):
        write_json(tmp_path / "config.json", config | {"quantization_config": scheme})
        rows = nybble.plan(tmp_path, gpu, **options)["operations"]
        return {" ".join(row["precision"].split()[:3]).rstrip(",") for row in rows if row["op"] == "moe"}

    return of


@pytest.mark.parametrize(
    ("scheme", "gpu", "quantized"),
    [
        (modelopt("NVFP4"), "rtx-5090", "nvfp4 x nvfp4"),
        (modelopt("NVFP4"), "dgx-spark", "nvfp4 x nvfp4"),
        (modelopt("NVFP4"), "b200", "nvfp4 x nvfp4"),
        (modelopt("NVFP4"), "h100", None),
        (modelopt("W4A16_NVFP4"), "rtx-5090", None),
        (modelopt("FP8"), "h100", "fp8 x fp8"),
        (modelopt("FP8_PB_WO"), "h100", None),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"experts": {"quant_algo": "FP8"}}),
            "h200",
            "fp8 x fp8",
        ),
        ({"quant_method": "fp8"}, "h100", "fp8 x fp8"),
        ({"quant_method": "fp8"}, "rtx-4090", "fp8 x fp8"),
        ({"quant_method": "fp8"}, "rtx-5090", "fp8 x fp8"),
        ({"quant_method": "fp8"}, "b200", None),
        ({"quant_method": "fp8"}, "a100", None),
        ({"quant_method": "mxfp4"}, "rtx-5090", None),
        (compressed("nvfp4-pack-quantized", {"num_bits": 4, "type": "float"}), "rtx-5090", "nvfp4 x nvfp4"),
        (compressed("nvfp4-pack-quantized", None), "rtx-5090", None),
        (compressed("float-quantized", {"num_bits": 8, "type": "float"}), "h100", "fp8 x fp8"),
        (compressed("float-quantized", {"num_bits": 8, "type": "int"}), "h100", None),
    ],
)
def test_the_default_follows_the_checkpoint_and_the_gpu(products, scheme, gpu, quantized):
    assert products(scheme, gpu) == BF16 | ({quantized} if quantized else set())
    assert products(scheme, gpu, activations="bf16") == BF16


def test_weights_quantised_while_loading_wait_to_be_asked(products):
    assert products(None, "h100", quantize="fp8") == BF16
    assert "fp8 x fp8" in products(None, "h100", quantize="fp8", activations="fp8")
    for asked in ("fp8", "fp4"):
        for gpu in ("rtx-5090", "b200"):
            assert "mxfp4 x mxfp8" in products(None, gpu, quantize="mxfp4", activations=asked)
    assert "fp8 x fp8" in products(None, "l40s", quantize="mxfp4", activations="fp8")
    assert "fp8 x fp8" in products(None, "rtx-5090", quantize="fp8", activations="fp8")
    with pytest.raises(nybble.Error, match=r"fp8 weights need FP8 tensor cores .* B200 lacks"):
        products(None, "b200", quantize="fp8", activations="fp8")
    with pytest.raises(nybble.Error, match="nvfp4 weights that were calibrated"):
        products(None, "rtx-5090", quantize="nvfp4", activations="fp4")


def test_the_default_gives_way_to_a_chosen_kernel_or_a_lesser_build(products):
    assert products(modelopt("NVFP4"), "rtx-5090", kernels={"moe": "cuda_moe_grouped_64"}) == BF16
    assert products(modelopt("NVFP4"), "rtx-5090", built_for="120") == BF16
    with pytest.raises(nybble.Error, match="not compiled in: build with CUDAARCHS=120a"):
        products(modelopt("NVFP4"), "rtx-5090", built_for="120", activations="fp4")
    with pytest.raises(nybble.Error, match="not compiled in: build with CUDAARCHS=120a"):
        nybble.plan("gpt-oss-20b", "rtx-5090", built_for="120", activations="fp8")


def test_a_build_without_tcgen05_names_its_remedy():
    with pytest.raises(nybble.Error, match=r"tcgen05\) \(not compiled in: build with CUDAARCHS=100a"):
        nybble.plan("gpt-oss-20b", "b200", built_for="100", activations="fp4")


def test_a_chosen_kernel_cannot_cancel_the_request():
    with pytest.raises(nybble.Error, match="chose cuda_moe_grouped_64, which does not quantise"):
        nybble.plan("gpt-oss-20b", "h100", activations="fp8", kernels={"moe": "cuda_moe_grouped_64"})


def test_a_layer_that_cannot_take_the_request_is_named():
    (warning,) = nybble.plan("qwen3-30b-a3b", "h100", quantize_head="fp8", activations="fp8")["warnings"]
    assert "stay in 16 bits for some layers, such as linear (nvfp4" in warning


def test_every_projection_of_a_layer_must_be_calibrated(products):
    layers = {"up_proj": {"quant_algo": "W4A16_NVFP4"}}
    assert products(modelopt("NVFP4", quantized_layers=layers), "rtx-5090") == BF16


def test_weights_alone_by_choice_are_not_blamed_on_the_gpu():
    rows = nybble.plan("qwen3-30b-a3b", "rtx-5090", activations="bf16")["operations"]
    rows = [row for row in rows if row["problem"].startswith("nvfp4")]
    rejected = [other for row in rows for other in row["rejected"] if "native" in other["kernel"]]
    assert {reason for other in rejected for reason in other["reasons"]} == {
        "runs only with --activations fp4",
        "the user chose bf16 activations",
    }


def calibrated(dialect, scale):
    """Both dialects hold the same weights, and store an input scale in their own way."""
    checkpoint = make_checkpoint("qwen3_moe", dialect)
    for name in checkpoint.tensors:
        if name.endswith(".input_scale"):
            checkpoint.tensors[name] = torch.tensor(scale)
        elif name.endswith(".input_global_scale"):
            checkpoint.tensors[name] = 1 / torch.tensor([scale])
    if dialect != "modelopt":
        group = checkpoint.config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"] = group["weights"] | {"dynamic": "local"}
    return checkpoint


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-nvfp4"])
def test_fp4_activations_use_the_checkpoints_input_scales(tmp_path, dialect):
    def error(scale):
        checkpoint = calibrated(dialect, scale)
        logits = load(checkpoint.write(tmp_path), activations="fp4").logits(TOKENS)
        return np.median(position_errors(logits, checkpoint.expected_logits()))

    assert 0.02 < error(2.0**-7) < 0.3
    assert error(2.0**-16) > 0.5  # it clips nearly everything


@pytest.mark.parametrize("junk", [0.0, -1.0, float("nan")])
def test_an_unusable_input_scale_stops_only_fp4_activations(tmp_path, junk):
    folder = calibrated("modelopt", junk).write(tmp_path)
    assert np.isfinite(load(folder).logits(TOKENS)).all()
    with pytest.raises(nybble.Error, match=r"q_proj\.weight has no usable input scale"):
        load(folder, activations="fp4")
