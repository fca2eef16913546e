"""FP8 weights in each exporter's layout, alone and beside FP4, against transformers on the same values."""

import math

import numpy as np
import pytest
import torch

import nybble
from checkpoints import TOKENS, assert_agrees, load, make_checkpoint, position_errors
from checkpoints.families import is_projection
from checkpoints.quantizers import fp8, nvfp4
from command_line import refusal, succeed
from torch_layers import on_hopper

QUERY = "model.layers.0.self_attn.q_proj"
# Both sides of most matrices end inside a block.
SIZES = {"hidden_size": 160, "moe_intermediate_size": 144, "num_experts": 4}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def compressed(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
# The config, what a scale covers, and the scales' name, type and shape (None for the grid's own).
LAYOUTS = {
    "blocks": (BLOCKS, "block", "weight_scale_inv", torch.float32, None),
    "blocks in ue8m0": (
        BLOCKS | {"fmt": "float8_e4m3fn"},
        "block",
        "weight_scale_inv",
        torch.float8_e8m0fnu,
        None,
    ),
    "tensor": ({"quant_method": "fp8"}, "tensor", "weight_scale", torch.float32, ()),
    "modelopt tensor": (modelopt("FP8"), "tensor", "weight_scale", torch.float32, ()),
    "modelopt rows": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "row", "weight_scale", torch.float32, (-1,)),
    "modelopt blocks": (modelopt("FP8_PB_WO"), "block", "weight_scale", torch.float32, "four axes"),
    "compressed tensor": (compressed("tensor"), "tensor", "weight_scale", torch.float16, (1,)),
    "compressed rows": (compressed("channel"), "row", "weight_scale", torch.bfloat16, None),
    "compressed blocks": (
        compressed("block", block_structure=[128, 128]),
        "block",
        "weight_scale",
        torch.bfloat16,
        None,
    ),
}


def projections(checkpoint):
    return [name.removesuffix(".weight") for name in checkpoint.weights if is_projection(name)]


def store_fp8(checkpoint, module, layout):
    _, covers, scale_name, scale_type, shape = LAYOUTS[layout]
    weight = checkpoint.weights[f"{module}.weight"]
    block = {"block": (128, 128), "row": (1, weight.shape[1]), "tensor": weight.shape}[covers]
    codes, scales, checkpoint.weights[f"{module}.weight"] = fp8(weight, block, scale_type)
    if shape == "four axes":
        scales = scales[:, None, :, None]
    elif shape is not None:
        scales = scales.reshape(shape)
    checkpoint.tensors |= {f"{module}.weight": codes, f"{module}.{scale_name}": scales}
    if covers == "tensor":
        checkpoint.tensors[f"{module}.input_scale"] = torch.tensor(0.01)


def fp8_checkpoint(layout="blocks", **sizes):
    checkpoint = make_checkpoint("qwen3_moe", **SIZES | sizes)
    checkpoint.config["quantization_config"] = LAYOUTS[layout][0]
    for module in projections(checkpoint):
        store_fp8(checkpoint, module, layout)
    return checkpoint


def formats_by_role(folder, **options):
    rows = nybble.plan(folder, "cpu", **options)["operations"]
    return {(row["role"], row["problem"].split()[0]) for row in rows if row["op"] in ("linear", "moe")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(tmp_path, device, layout):
    checkpoint = fp8_checkpoint(layout)
    logits = load(checkpoint.write(tmp_path, shards=2), device).logits(TOKENS)
    assert_agrees(logits, checkpoint.expected_logits(), device)


def test_formats_mixed_by_layer(tmp_path, device):
    checkpoint = make_checkpoint("qwen3_moe", **SIZES)
    algorithms = {
        "model.layers.0.mlp.experts": "NVFP4",
        "model.layers.1.mlp.experts": "FP8",
        QUERY: "FP8",
        "model.layers.0.self_attn.v_proj": "NVFP4",
    }
    checkpoint.config["quantization_config"] = modelopt("MIXED_PRECISION") | {
        "quantized_layers": {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    }
    for name, algorithm in algorithms.items():
        for module in filter(lambda module, name=name: module.startswith(name), projections(checkpoint)):
            if algorithm == "FP8":
                store_fp8(checkpoint, module, "modelopt tensor")
            else:
                checkpoint.store_modelopt(module, nvfp4(checkpoint.weights[f"{module}.weight"]))
    assert_agrees(
        load(checkpoint.write(tmp_path), device).logits(TOKENS), checkpoint.expected_logits(), device
    )
    mixed = {("qkv", "fp8"), ("qkv", "bf16"), ("qkv", "nvfp4"), ("experts", "fp8"), ("experts", "nvfp4")}
    assert formats_by_role(tmp_path) >= mixed


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_quantizing_while_loading(tmp_path, device, family):
    def round_rows(name, weight):
        weight = weight.bfloat16().float()
        if not is_projection(name) and name != "lm_head.weight":
            return weight
        scales = weight.abs().amax(1, keepdim=True) / 448 * (1 + torch.arange(16) / 16).view(16, 1, 1)
        candidates = (weight / scales).to(torch.float8_e4m3fn).float() * scales
        return candidates[(candidates - weight).square().sum(2).argmin(0), torch.arange(len(weight))]

    expected = make_checkpoint(family, "fp32", edit=round_rows).expected_logits()
    folder = make_checkpoint(family).write(tmp_path)
    assert_agrees(load(folder, device, quantize="fp8", quantize_head="fp8").logits(TOKENS), expected, device)
    assert position_errors(load(folder).logits(TOKENS), expected).min() > 1e-3


@on_hopper
def test_fp8_activations_change_the_logits_a_little(tmp_path, device):
    checkpoint = fp8_checkpoint(moe_intermediate_size=160)
    folder = checkpoint.write(tmp_path)
    # The planner might not use FP8 for so few tokens.
    fast = load(folder, device, activations="fp8", kernels={"moe": "cuda_moe_pipelined_fp8"}).logits(TOKENS)
    for logits in (fast, load(folder, activations="fp8").logits(TOKENS)):
        assert 0.005 < np.median(position_errors(logits, checkpoint.expected_logits())) <= 0.08


def test_fp8_is_not_quantised_again(tmp_path):
    with pytest.raises(nybble.Error, match=r"already quantised .* is fp8"):
        load(fp8_checkpoint().write(tmp_path), quantize="nvfp4")


@pytest.mark.parametrize(
    ("suffix", "change", "complaint"),
    [
        ("weight_scale_inv", lambda scales: scales.T, r"is \[2, 4\], but .* \[4, 2\] for blocks"),
        ("weight_scale_inv", lambda scales: scales.int(), "I32"),
        ("weight_scale_inv", lambda scales: scales * math.nan, "scale of -?nan"),
        ("weight", lambda codes: torch.full_like(codes, math.nan), "holds NaN"),
        ("weight", lambda codes: codes.to(torch.float8_e5m2), "F8_E5M2"),
        ("weight", lambda codes: codes.bfloat16(), "weight_scale_inv has no place"),
        ("weight_scale", lambda _: torch.tensor(2.0), "weight_scale has no place"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, suffix, change, complaint):
    checkpoint = fp8_checkpoint()
    name = f"{QUERY}.{suffix}"
    checkpoint.tensors[name] = change(checkpoint.tensors.get(name))
    with pytest.raises(nybble.Error, match=f"{QUERY}.*{complaint}"):
        load(checkpoint.write(tmp_path))


def test_generated_weights_follow_the_config(tmp_path):
    folder = fp8_checkpoint().write(tmp_path)
    assert formats_by_role(folder) >= {
        ("qkv", "fp8"),
        ("experts", "fp8"),
        ("router", "bf16"),
        ("head", "bf16"),
    }
    fast, exact = (
        load(folder, device, load_format="dummy").logits(TOKENS) for device in ("cpu", "reference")
    )
    assert_agrees(fast, exact, "cpu")


def test_the_command_line(chat_model):
    assert succeed(
        "run", str(chat_model), "--device", "cpu", "--quantize", "fp8", "--max-tokens", "4", "-p", "a"
    )
    complaint = refusal(
        "plan", str(chat_model), "--device", "a100", "--quantize", "fp8", "--activations", "fp8"
    )
    assert "FP8 activations need the tensor cores of Ada, Hopper or sm_120" in complaint
