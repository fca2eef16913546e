"""nybble.torch's activation quantisers against the formats' definitions, written in plain torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
import nybble.torch as kernels
from torch_layers import random

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ONE = torch.tensor(1.0)


def to_e2m1(values):
    """Packed codes. Even codes are tried first, so that they win ties."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (values.double().abs().clamp(max=6).unsqueeze(-1) - E2M1[order]).abs()
    codes = (order[distances.argmin(-1)] + 8 * values.signbit()).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def from_e2m1(codes):
    return torch.cat([E2M1, -E2M1])[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long()]


def expected_nvfp4(values, global_scale):
    blocks = values.float().unflatten(1, (-1, 16))
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = (global_scale * (largest * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    multipliers = torch.where(scales.float() == 0, 0, 1 / (scales.float() * (1 / global_scale)))
    return to_e2m1(blocks * multipliers), scales.squeeze(-1).view(torch.uint8)


def expected_mx(values, largest_code):
    blocks = values.double().unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / largest_code).log2().ceil().clamp(min=-127)
    scaled = blocks / exponents.exp2()
    codes = to_e2m1(scaled) if largest_code == 6 else scaled.flatten(1).to(torch.float8_e4m3fn)
    return codes, (exponents + 127).squeeze(-1).to(torch.uint8)


def swizzle(scales):
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape)


def activations(rows, columns, dtype=torch.bfloat16):
    """Blocks of very different sizes, and a block of zeros."""
    values = random(rows, columns) * random(rows, columns // 16, seed=1).mul(2).exp2().repeat_interleave(
        16, 1
    )
    values[:1, :32] = 0
    return values.to(dtype)


def offsets(counts):
    sums = [[0, *counts], [0, *(-(-count // 128) * 128 for count in counts)]]
    return tuple(torch.tensor(sums).cumsum(1).int())


def assert_same_bytes(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


any_dtype = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
row_counts = st.sampled_from([0, 1, 31, 33, 128, 129, 300])


@settings(max_examples=40)
@given(row_counts, st.sampled_from([16, 48, 64, 352, 1040]), any_dtype, st.sampled_from([1, 0.37, 21.5, 4e3]))
def test_nvfp4(rows, columns, dtype, global_scale):
    values, global_scale = activations(rows, columns, dtype), ONE * global_scale
    codes, scales = expected_nvfp4(values, global_scale)
    decoded = from_e2m1(codes) * (scales.view(torch.float8_e4m3fn).float() / global_scale).repeat_interleave(
        16, 1
    )
    for swizzled in (True, False):
        actual = kernels.scaled_fp4_quant(values, global_scale, swizzled)
        assert [part.dtype for part in actual] == [torch.uint8, torch.float8_e4m3fn]
        assert_same_bytes(actual, (codes, swizzle(scales) if swizzled else scales))
        restored = kernels.scaled_fp4_dequant(*actual, global_scale, swizzled, dtype=dtype)
        assert torch.equal(restored, decoded.to(dtype))


@settings(max_examples=40)
@given(row_counts, st.sampled_from([32, 96, 128, 1056]), any_dtype, st.booleans())
def test_mx_formats(rows, columns, dtype, swizzled):
    values = activations(rows, columns, dtype)
    for quantize, dequantize, largest, decode in [
        (kernels.mxfp4_quant, kernels.mxfp4_dequant, 6, from_e2m1),
        (kernels.mxfp8_quant, kernels.mxfp8_dequant, 448, torch.Tensor.float),
    ]:
        codes, scales = expected_mx(values, largest)
        actual = quantize(values, swizzled)
        assert [part.dtype for part in actual] == [codes.dtype, torch.float8_e8m0fnu]
        assert_same_bytes(actual, (codes, swizzle(scales) if swizzled else scales))
        decoded = decode(codes) * (scales.double() - 127).exp2().repeat_interleave(32, 1)
        assert torch.equal(dequantize(*actual, swizzled, dtype=torch.float32), decoded.float())


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([0, 0, 1, 5, 128, 129]), min_size=1, max_size=6), st.integers(0, 3), any_dtype
)
def test_experts_are_quantised_as_if_alone(counts, spare_rows, dtype):
    values = activations(sum(counts) + spare_rows, 176, dtype)
    values[sum(counts) :] = math.nan
    routing = (3.0 ** torch.arange(len(counts)), *offsets(counts))
    codes, scales = kernels.scaled_fp4_experts_quant(values, *routing, topk=2)
    restored = kernels.scaled_fp4_experts_dequant(codes, scales, *routing)

    wanted_codes, wanted_values = torch.zeros_like(codes), torch.zeros_like(restored)
    wanted_scales = torch.zeros_like(scales)
    for count, global_scale, first, first_scale in zip(counts, *routing, strict=False):
        alone = kernels.scaled_fp4_quant(values[first : first + count], global_scale)
        wanted_codes[first : first + count] = alone[0]
        wanted_scales[first_scale : first_scale + len(alone[1])] = alone[1]
        wanted_values[first : first + count] = kernels.scaled_fp4_dequant(*alone, global_scale)
    assert_same_bytes((codes, scales, restored), (wanted_codes, wanted_scales, wanted_values))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_gives_the_bytes_of_activation_then_quantisation(dtype):
    values = activations(300, 2 * 784, dtype).clamp(-200, 200)
    activated = kernels.silu_and_mul(values)
    gate, up = values.double().chunk(2, dim=-1)
    rounded_once = (torch.nn.functional.silu(gate) * up).to(dtype)
    torch.testing.assert_close(activated, rounded_once, atol=1e-30, rtol=2**-7)
    assert ((activated != rounded_once) & (rounded_once.abs() > 1e-30)).float().mean() < 1e-3

    routing = (torch.tensor([2.0, 9, 50]), *offsets([170, 0, 130]), 2)
    assert_same_bytes(
        kernels.silu_and_mul_scaled_fp4_experts_quant(values, *routing),
        kernels.scaled_fp4_experts_quant(activated, *routing),
    )
    assert_same_bytes(
        kernels.silu_and_mul_scaled_fp4_quant(values, ONE), kernels.scaled_fp4_quant(activated, ONE)
    )


def test_a_hugely_negative_gate_gives_zero():
    assert kernels.silu_and_mul(torch.tensor([-3e38, -200, 3e38, 1e30])).tolist() == [0, 0]


@pytest.mark.parametrize("global_scale", [0, 1e-45, 1e-39, 1e-30, 1e30, 3e38, math.inf, -1, math.nan])
def test_no_global_scale_yields_nan(global_scale):
    sizes = torch.tensor([0, 1e-40, 1e-36, 1e-3, 1, 1e30, 3e38, math.inf]).unsqueeze(1)
    values = torch.cat([sizes * torch.linspace(-1, 1, 8), torch.zeros(8, 8)], dim=1).bfloat16()
    codes, scales = kernels.scaled_fp4_quant(values, ONE * global_scale)
    restored = kernels.scaled_fp4_dequant(codes, scales, ONE * global_scale)
    assert not scales.float().isnan().any()
    assert not restored.isnan().any()
    assert not restored[values == 0].any()
    assert not codes[:, 4:].any()


@pytest.mark.parametrize(("size", "global_scale"), [(3e-38, 3e38), (1e-35, 3e38), (3e38, 2e-39)])
def test_an_extreme_global_scale_serves_values_that_suit_it(size, global_scale):
    values = size * torch.linspace(-1, 1, 16).unsqueeze(0)
    restored = kernels.scaled_fp4_dequant(
        *kernels.scaled_fp4_quant(values, ONE * global_scale), ONE * global_scale, dtype=torch.float32
    )
    assert (restored.double() - values).norm() < 0.2 * values.double().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_largest_values_come_back_finite(dtype):
    values = torch.finfo(dtype).max * torch.tensor([[1, -1] * 16], dtype=dtype)
    assert torch.equal(kernels.mxfp4_dequant(*kernels.mxfp4_quant(values), dtype=dtype), values)
    assert torch.equal(kernels.mxfp8_dequant(*kernels.mxfp8_quant(values), dtype=dtype), values)


def test_nan_spoils_only_its_own_block():
    values = activations(2, 64)
    values[1, 40] = math.nan
    nvfp4 = kernels.scaled_fp4_dequant(*kernels.scaled_fp4_quant(values, ONE), ONE)
    assert nvfp4.isnan().flatten().nonzero().flatten().tolist() == list(range(96, 112))
    mxfp8 = kernels.mxfp8_dequant(*kernels.mxfp8_quant(values))
    assert mxfp8.isnan().flatten().nonzero().flatten().tolist() == list(range(96, 128))


def test_vllm_shapes_and_padding():
    values = activations(6, 48)
    expected = kernels.scaled_fp4_quant(values, ONE)
    assert_same_bytes(kernels.scaled_fp4_quant(values.view(2, 3, 48), ONE[None], backend="cutlass"), expected)
    assert_same_bytes(kernels.scaled_fp4_quant(values.T.contiguous().T, ONE), expected)
    assert_same_bytes(kernels.scaled_fp4_quant(values.repeat(1, 2)[:, 48:], ONE), expected)
    assert kernels.scaled_fp4_quant(values[0], ONE)[0].shape == (1, 24)
    padded = kernels.scaled_fp4_quant(torch.nn.functional.pad(values, (0, 80)), ONE)
    assert_same_bytes(kernels.scaled_fp4_quant(values, ONE, padded_n=128), padded)


def test_torch_compile():
    def model(values, global_scales, *routing):
        codes, scales = kernels.silu_and_mul_scaled_fp4_experts_quant(values, global_scales, *routing, 2)
        values = kernels.scaled_fp4_experts_dequant(codes, scales, global_scales, *routing)
        values = kernels.mxfp4_dequant(*kernels.mxfp4_quant(values))
        values = kernels.mxfp8_dequant(*kernels.mxfp8_quant(values, False), False)
        return scales, *kernels.scaled_fp4_quant(kernels.silu_and_mul(values), global_scales[0], padded_n=64)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for counts in ([3, 0, 4], [130, 9, 1]):
        arguments = (
            activations(sum(counts), 128).requires_grad_(),
            torch.tensor([1.0, 2, 3]),
            *offsets(counts),
        )
        assert_same_bytes(compiled(*arguments), model(*arguments))


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("input_tensor", torch.zeros(5, 48), "32 divides"),
        ("input_tensor", torch.zeros(5, 64).int(), "int32"),
        ("input_tensor", [1.0], "a tensor"),
        ("input_global_scale", torch.ones(2).double(), "float32"),
        ("input_global_scale", torch.ones(2, 1), r"\[2\]"),
        ("expert_offsets", torch.tensor([0, 2, 5]), "int32"),
        ("expert_offsets", int32(0, 5), r"\[3\]"),
        ("expert_offsets", int32(0, 2, 6), "the 5 rows"),
        ("expert_offsets", int32(0, 4, 3), "never fall"),
        ("expert_offsets", int32(1, 2, 5), "start at 0"),
        ("blockscale_offsets", int32(0, 2, 5), "entry 1 is 2"),
        ("blockscale_offsets", int32(0, 0, 128), "entry 1 is 0"),
        ("blockscale_offsets", int32(-128, 0, 128), "entry 0 is -128"),
        ("blockscale_offsets", int32(0, 256, 384), "entry 1 is 256"),
    ],
)
def test_a_wrong_argument_is_named(name, value, complaint):
    arguments = {
        "input_tensor": torch.zeros(5, 64),
        "input_global_scale": torch.ones(2),
        "expert_offsets": int32(0, 2, 5),
        "blockscale_offsets": int32(0, 128, 256),
    }
    with pytest.raises(nybble.Error, match=f"^{name} .*{complaint}"):
        kernels.silu_and_mul_scaled_fp4_experts_quant(**{**arguments, name: value}, topk=1)


def test_the_other_functions_name_a_wrong_argument():
    values = torch.zeros(5, 64)
    codes, scales = kernels.mxfp4_quant(values)
    for complaint, call in {
        "backend 'flashinfer-trtllm' needs": lambda: kernels.scaled_fp4_quant(
            values, ONE, backend="flashinfer-trtllm"
        ),
        "padded_n must be": lambda: kernels.scaled_fp4_quant(values, ONE, padded_n=48),
        "input_global_scale must have": lambda: kernels.scaled_fp4_quant(values, torch.ones(5)),
        "input_global_scale must be a tensor": lambda: kernels.scaled_fp4_quant(values, 1.0),
        "input must end": lambda: kernels.mxfp8_quant(values[:, :16]),
        "input must end in a dimension that 2": lambda: kernels.silu_and_mul(values[:, :3]),
        r"scales must have shape \[5, 2\]": lambda: kernels.mxfp4_dequant(codes, scales, False),
        "scales must be torch.float8_e4m3fn": lambda: kernels.scaled_fp4_dequant(codes, scales, ONE),
        "is_sf_swizzled_layout must be": lambda: kernels.mxfp4_dequant(codes, scales, torch.float32),
        "codes must be": lambda: kernels.mxfp4_dequant(values, scales),
        "dtype must be": lambda: kernels.mxfp4_dequant(codes, scales, dtype=torch.int8),
    }.items():
        with pytest.raises(nybble.Error, match=f"^{complaint}"):
            call()
