"""nybble.torch's mHC functions against transformers' modules and a float64 form of the definition."""

import inspect
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4HyperConnection,
    DeepseekV4HyperHead,
    DeepseekV4RMSNorm,
)

import nybble
from nybble.torch import hc_split_sinkhorn, mhc_fused_post_pre, mhc_head, mhc_post, mhc_pre
from torch_layers import (
    assert_graph_replays,
    compile_for,
    gpu_launches,
    misaligned,
    moved,
    on_cuda,
    on_each_device,
    on_hopper,
    random,
)

TOLERANCE = 0.004
NUMBERS = {
    "rms_eps": 1e-6,
    "hc_pre_eps": 1e-6,
    "hc_sinkhorn_eps": 1e-6,
    "hc_post_mult_value": 2.0,
    "sinkhorn_repeat": 20,
}


with_usual_and_huge_logits = pytest.mark.parametrize(
    "sharpness", [1, 300], ids=["usual logits", "huge logits"]
)


def weights(hidden, mixes=24, sharpness=1.0, device="cpu"):
    tensors = {
        "fn": random(mixes, 4 * hidden, seed=1) / math.sqrt(4 * hidden),
        "hc_scale": sharpness * torch.tensor([0.7, 1.3, 2.1][: 3 if mixes == 24 else 1]),
        "hc_base": random(mixes, seed=2),
    }
    return moved(tensors, device)


def norm(hidden, device="cpu", dtype=torch.bfloat16):
    return {"norm_weight": (1 + random(hidden, seed=3) / 2).to(device, dtype), "norm_eps": 1e-5}


def post_inputs(outer, hidden, dtype=torch.bfloat16, device="cpu"):
    """The streams differ in size and the mixing is far from symmetric, so a transposition shows."""
    sizes = torch.tensor([[0.5], [1], [2], [4]], device=device)
    tensors = {
        "x": random(*outer, hidden, seed=4).to(dtype),
        "residual": (random(*outer, 4, hidden, seed=5).to(device) * sizes).to(dtype),
        "post_layer_mix": 2 * random(*outer, 4, 1, seed=6).sigmoid(),
        "comb_res_mix": (3 * random(*outer, 4, 4, seed=7)).softmax(-1),
    }
    return moved(tensors, device)


def fused_arguments(tokens, hidden, device):
    inputs = post_inputs([tokens], hidden, device=device)
    return {**inputs, **weights(hidden, device=device), **NUMBERS, **norm(hidden, device)}


def exact_post(x, residual, post_layer_mix, comb_res_mix):
    mixed = torch.einsum("...ij,...ih->...jh", comb_res_mix.double(), residual.double())
    return post_layer_mix.double() * x.double().unsqueeze(-2) + mixed


def exact_mixing(mixes, scale, base, pre_eps, sinkhorn_eps, post_scale, iterations):
    logits = mixes.double() * scale.double()[[0] * 4 + [1] * 4 + [2] * 16] + base.double()
    comb = logits[..., 8:].unflatten(-1, (4, 4)).softmax(-1) + sinkhorn_eps
    for dimension in [-2] + [-1, -2] * (iterations - 1):
        comb = comb / (comb.sum(dimension, keepdim=True) + sinkhorn_eps)
    return logits[..., :4].sigmoid() + pre_eps, post_scale * logits[..., 4:8].sigmoid(), comb


def exact_pre(
    residual, fn, hc_scale, hc_base, rms_eps, *numbers, norm_weight=None, norm_eps=None, outside=False
):
    flat = residual.double().flatten(-2)
    mean_square = flat.square().mean(-1, keepdim=True)
    root = mean_square.sqrt() + rms_eps if outside else (mean_square + rms_eps).sqrt()
    pre, post, comb = exact_mixing(flat @ fn.double().T / root, hc_scale, hc_base, *numbers)
    collapsed = (pre.unsqueeze(-1) * residual.double()).sum(-2)
    if norm_weight is not None:
        collapsed = torch.rms_norm(collapsed, collapsed.shape[-1:], norm_weight.double(), norm_eps)
    return post.unsqueeze(-1), comb, collapsed


def assert_close(actual, expected, tolerance=TOLERANCE):
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.shape, got.device) == (wanted.shape, wanted.device)
        error, size = float((got.double() - wanted.double()).norm()), float(wanted.double().norm())
        assert error <= tolerance * size, f"output {index}"


def assert_equal(actual, expected):
    assert all(torch.equal(got, wanted) for got, wanted in zip(actual, expected, strict=True))


def transformers_pre(residual, fn, hc_scale, hc_base, norm_weight, norm_eps):
    hidden = residual.shape[-1]
    connection = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=hidden))
    connection.load_state_dict({"fn": fn, "scale": hc_scale, "base": hc_base})
    layer_norm = DeepseekV4RMSNorm(hidden, norm_eps)
    layer_norm.load_state_dict({"weight": norm_weight})
    with torch.no_grad():
        post, comb, collapsed = connection.to(residual.device)(residual[None])
        return post[0].unsqueeze(-1), comb[0], layer_norm.to(residual.device)(collapsed[0].float())


def assert_agrees_with_transformers_and_float64(device, tokens, hidden, sharpness):
    inputs, layer_norm = post_inputs([tokens], hidden, device=device), norm(hidden, device)
    parameters = weights(hidden, sharpness=sharpness, device=device)
    residual, *fused = mhc_fused_post_pre(**inputs, **parameters, **NUMBERS, **layer_norm)
    assert [output.dtype for output in fused] == [torch.float32, torch.float32, torch.bfloat16]
    unfused_residual = mhc_post(**inputs)
    unfused = mhc_pre(residual, **parameters, **NUMBERS, **layer_norm)
    assert_close([residual, unfused_residual], [exact_post(**inputs)] * 2)
    exact = exact_pre(residual, *parameters.values(), *NUMBERS.values(), **layer_norm)
    assert_close(fused, exact)
    assert_close(unfused, exact)
    assert_close(fused, transformers_pre(residual, **parameters, **layer_norm))
    assert_same = assert_equal if device == "cpu" else assert_close  # a GPU's kernels order their sums freely
    assert_same([residual, *fused], [unfused_residual, *unfused])


@on_each_device
@with_usual_and_huge_logits
@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [*((tokens, 4096) for tokens in (0, 1, 2, 8, 32, 33, 384)), (33, 7168), (8192, 128)],
)
def test_agrees_with_transformers_and_float64(device, tokens, hidden, sharpness):
    assert_agrees_with_transformers_and_float64(device, tokens, hidden, sharpness)


@on_cuda
@with_usual_and_huge_logits
@pytest.mark.parametrize(
    ("tokens", "hidden"), [*((tokens, 7168) for tokens in (0, 1, 2, 8, 32, 384, 8192)), (8192, 4096)]
)
def test_large_sizes_agree_too(device, tokens, hidden, sharpness):
    assert_agrees_with_transformers_and_float64(device, tokens, hidden, sharpness)


@with_usual_and_huge_logits
def test_the_cpu_takes_any_width(sharpness):
    assert_agrees_with_transformers_and_float64("cpu", 5, 3, sharpness)


@on_each_device
@pytest.mark.parametrize("tokens", [7, 70])
@pytest.mark.parametrize(
    ("hidden", "numbers", "outside", "norm_dtype"),
    [
        (8, (0.4, 0.03, 1e-30, 2.5, 1), False, None),
        (72, (0.4, 0.0, 0.03, 1.0, 2), True, torch.float16),
        (1000, (0.0, 0.4, 0.4, 2.5, 3), False, torch.float32),
        (16384, (0.03, 0.03, 0.4, 1.0, 4), True, torch.bfloat16),
    ],
)
def test_widths_and_settings_in_bf16(device, tokens, hidden, numbers, outside, norm_dtype):
    inputs = post_inputs([tokens], hidden, device=device)
    shared = (*weights(hidden, device=device).values(), *numbers)
    options = {**norm(hidden, device, norm_dtype), "norm_eps": 5.0} if norm_dtype else {}
    residual, *fused = mhc_fused_post_pre(*inputs.values(), *shared, **options, eps_outside_sqrt=outside)
    assert_close([residual], [exact_post(**inputs)])
    exact = exact_pre(residual, *shared, **options, outside=outside)
    assert_close(fused, exact)
    assert_close(mhc_pre(residual, *shared, **options, eps_outside_sqrt=outside), exact)


@settings(max_examples=40)
@given(
    outer=st.lists(st.integers(0, 4), max_size=2),
    hidden=st.integers(1, 700),
    epsilons=st.tuples(*[st.sampled_from([0.0, 0.03, 0.4])] * 3),
    post_scale=st.sampled_from([1.0, 2.5]),
    iterations=st.integers(1, 4),
    outside=st.booleans(),
    normed=st.booleans(),
)
def test_every_setting_is_honoured(outer, hidden, epsilons, post_scale, iterations, outside, normed):
    residual = random(*outer, 4, hidden, seed=8) / 3
    arguments = (residual, *weights(hidden).values(), *epsilons, post_scale, iterations)
    options = {**norm(hidden), "norm_eps": 0.2} if normed else {}
    expected = exact_pre(*arguments, **options, outside=outside)
    assert_close(mhc_pre(*arguments, **options, eps_outside_sqrt=outside), expected, 1e-5)


def assert_head_agrees_with_transformers(device, outer, hidden, dtype):
    residual = post_inputs(outer, hidden, dtype, device)["residual"]
    parameters, layer_norm = weights(hidden, mixes=4, device=device), norm(hidden, device)
    head = DeepseekV4HyperHead(DeepseekV4Config(hidden_size=hidden)).requires_grad_(False).to(device)
    head.load_state_dict({f"hc_{name.removeprefix('hc_')}": value for name, value in parameters.items()})
    collapsed = mhc_head(residual, **parameters)
    assert collapsed.dtype == dtype
    assert_close([collapsed], [head(residual)])
    normed = torch.rms_norm(head(residual).float(), [hidden], layer_norm["norm_weight"].float(), 1e-5)
    assert_close([mhc_head(residual, **parameters, **layer_norm)], [normed])


@on_each_device
@pytest.mark.parametrize(("outer", "hidden"), [((2, 7), 200), ((1, 1), 4096), ((3, 50), 7168), ((1, 0), 64)])
def test_head_agrees_with_transformers(device, outer, hidden):
    assert_head_agrees_with_transformers(device, outer, hidden, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_cpus_head_takes_other_dtypes(dtype):
    assert_head_agrees_with_transformers("cpu", (2, 7), 200, dtype)


@on_each_device
@pytest.mark.parametrize("size", [1, 1e4, 1e30])
@pytest.mark.parametrize("outer", [(2, 5), (1, 0), (), (1001,)])
def test_split_sinkhorn(device, outer, size):
    mixes, (_, scale, base) = size * random(*outer, 24).to(device), weights(8, device=device).values()
    assert_close(
        hc_split_sinkhorn(mixes, scale, base), exact_mixing(mixes, scale, base, 1e-6, 1e-6, 2, 20), 1e-4
    )
    assert_close(
        hc_split_sinkhorn(mixes, scale, base, 4, 2, 0.1),
        exact_mixing(mixes, scale, base, 0.1, 0.1, 2, 2),
        1e-4,
    )


def test_arguments_go_by_position_and_hints_change_nothing():
    inputs, parameters = post_inputs([3], 64), weights(64)
    expected = mhc_fused_post_pre(**inputs, **parameters, **NUMBERS, **norm(64))
    shared = (*parameters.values(), *NUMBERS.values(), 8, 3, *norm(64).values())
    assert_equal(mhc_fused_post_pre(*inputs.values(), *shared), expected)
    assert_equal(mhc_pre(expected[0], *shared), expected[1:])
    inputs["post_layer_mix"] = inputs["post_layer_mix"].squeeze(-1)
    assert torch.equal(mhc_post(**inputs), expected[0])


@on_each_device
def test_any_strides_and_addresses_give_the_same_result(device):
    arguments = fused_arguments(6, 40, device)
    expected = mhc_fused_post_pre(**arguments)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            scattered = torch.stack([value, value.flip(0)], dim=-1)[..., 0]
            spaced = torch.stack([value, value.flip(0)], dim=1)[:, 0]
            for strided in (scattered, spaced, *misaligned(value)):
                assert_equal(mhc_fused_post_pre(**{**arguments, name: strided}), expected)
    copies = arguments["x"].unsqueeze(1).expand(-1, 4, -1)  # the first layer's residual
    rest = {**weights(40, device=device), **NUMBERS}
    assert_equal(mhc_pre(copies, **rest), mhc_pre(copies.clone(), **rest))


@on_each_device
@pytest.mark.parametrize("tokens", [9, 70])
def test_a_nan_token_harms_no_other(device, tokens):
    arguments = fused_arguments(tokens, 64, device)
    clean = mhc_fused_post_pre(**arguments)
    arguments["x"][4, 7] = math.nan
    others = torch.arange(tokens, device=device) != 4
    outputs = mhc_fused_post_pre(**arguments)
    assert_equal([output[others] for output in outputs], [output[others] for output in clean])
    assert outputs[3][4].isnan().all()


def every_function(hidden, device):
    """Each takes what the one before it wrote."""
    parameters, head = weights(hidden, device=device), weights(hidden, mixes=4, device=device)
    layer_norm = norm(hidden, device)

    def model(residual):
        *mixing, x = mhc_pre(residual, **parameters, **NUMBERS)
        residual, *mixing, x = mhc_fused_post_pre(x, residual, *mixing, **parameters, **NUMBERS, **layer_norm)
        x = mhc_head(mhc_post(x, residual, *mixing), **head)
        return x, *hc_split_sinkhorn(x[:, :24].float(), parameters["hc_scale"], parameters["hc_base"])

    return model


@on_each_device
def test_torch_compile(device):
    model = every_function(64, device)
    compiled = compile_for(device, model)
    for tokens in (5, 40):
        residual = post_inputs([tokens], 64, device=device)["residual"].requires_grad_()
        assert_equal(compiled(residual), model(residual))


@on_cuda
@pytest.mark.parametrize("tokens", [1, 32, 384])
def test_a_captured_graph_replays_on_new_inputs(device, tokens):
    residuals = [[random(tokens, 4, 4096, seed=seed).to(device, torch.bfloat16)] for seed in range(3)]
    assert_graph_replays(every_function(4096, device), *residuals)


FIRST_CALL_IS_CAPTURED = """
import torch
from nybble.torch import mhc_pre

residual = torch.randn(3, 4, 4096, device="cuda").bfloat16()
weights = [torch.randn(shape, device="cuda") / 100 for shape in [(24, 4 * 4096), (3,), (24,)]]
arguments = residual, *weights, 1e-6, 1e-6, 1e-6, 2.0, 20
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outputs = mhc_pre(*arguments)
graph.replay()
assert all(map(torch.equal, outputs, mhc_pre(*arguments)))
"""


@on_cuda
def test_a_process_may_capture_its_very_first_call(device):
    """That call starts the library's own CUDA runtime, plans, and loads the kernel."""
    result = subprocess.run([sys.executable, "-c", FIRST_CALL_IS_CAPTURED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@on_hopper
@pytest.mark.parametrize("hidden", [4096, 7168])
def test_the_fused_form_is_one_launch_up_to_32_tokens(device, hidden):
    calls = [fused_arguments(tokens, hidden, device) for tokens in (1, 2, 8, 17, 32)]
    launches = gpu_launches(lambda: [mhc_fused_post_pre(**arguments) for arguments in calls])
    assert len(launches) == len(calls), launches


@on_cuda
@pytest.mark.parametrize(
    ("hidden", "dtype", "complaint"),
    [
        (64, torch.float32, "^residual must be torch.bfloat16 on a GPU"),
        (64, torch.float16, "^residual must be torch.bfloat16 on a GPU"),
        (68, torch.bfloat16, "^residual .* 8 divides"),
        (16392, torch.bfloat16, "^residual .* at most 16384"),
    ],
)
def test_a_gpu_refuses_what_its_kernels_lack(device, hidden, dtype, complaint):
    with pytest.raises(nybble.Error, match=complaint):
        mhc_fused_post_pre(**fused_arguments(3, hidden, device) | post_inputs([3], hidden, dtype, device))


@on_cuda
def test_a_gpu_refuses_a_sinkhorn_epsilon_of_zero(device):
    with pytest.raises(nybble.Error, match=r"^hc_sinkhorn_eps must be at least 1e-30 on a GPU"):
        mhc_fused_post_pre(**fused_arguments(3, 64, device) | {"hc_sinkhorn_eps": 0.0})


@on_cuda
def test_an_argument_left_on_the_host_is_named(device):
    arguments = fused_arguments(3, 64, device)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name != "residual":
            with pytest.raises(nybble.Error, match=f"^{name} must be on device cuda"):
                mhc_fused_post_pre(**{**arguments, name: value.cpu()})


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("residual", torch.zeros(3, 2, 64), "2 streams; only 4"),
        ("residual", torch.zeros(64), "shape"),
        ("residual", torch.zeros(3, 4, 64).double(), "float64"),
        ("residual", None, "a tensor"),
        ("x", torch.zeros(3, 64), "bfloat16"),
        ("x", torch.zeros(2, 64).bfloat16(), r"\[3, 64\]"),
        ("post_layer_mix", torch.zeros(3, 1, 4), r"\[3, 4, 1\]"),
        ("comb_res_mix", torch.zeros(3, 16), r"\[3, 4, 4\]"),
        ("comb_res_mix", torch.zeros(3, 4, 4).bfloat16(), "float32"),
        ("fn", torch.zeros(256, 24), r"\[24, 256\]"),
        ("fn", torch.zeros(24, 256, device="meta"), "meta"),
        ("hc_scale", torch.zeros(1), r"\[3\]"),
        ("hc_base", torch.zeros(24).half(), "float32"),
        ("norm_weight", torch.zeros(63), r"\[64\]"),
        ("norm_eps", None, "with norm_weight"),
        ("rms_eps", -1, "negative"),
        ("hc_sinkhorn_eps", math.nan, "finite"),
        ("hc_pre_eps", "1e-6", "a number"),
        ("n_splits", torch.zeros(64), "an integer"),
        ("eps_outside_sqrt", torch.zeros(64), "True or False"),
        ("sinkhorn_repeat", 0, "from 1 to 1000"),
        ("sinkhorn_repeat", 2.5, "an integer"),
    ],
)
def test_a_wrong_argument_is_named(name, value, complaint):
    arguments = {**post_inputs([3], 64), **weights(64), **NUMBERS, **norm(64), name: value}
    for function in (mhc_fused_post_pre, mhc_pre, mhc_post):
        parameters = inspect.signature(function).parameters
        if name in parameters:
            with pytest.raises(nybble.Error, match=f"^{name} .*{complaint}"):
                function(**{key: arguments[key] for key in arguments if key in parameters})


def test_sinkhorn_and_head_name_a_wrong_argument():
    _, scale, base = weights(8).values()
    with pytest.raises(nybble.Error, match="hc_mult is 2; only 4"):
        hc_split_sinkhorn(torch.zeros(1, 1, 8), scale, base, hc_mult=2)
    with pytest.raises(nybble.Error, match=r"mixes must have shape \[1, 24\]"):
        hc_split_sinkhorn(torch.zeros(1, 8), scale, base)
    with pytest.raises(nybble.Error, match="sinkhorn_iters"):
        hc_split_sinkhorn(torch.zeros(1, 24), scale, base, sinkhorn_iters=10**6)
    with pytest.raises(nybble.Error, match=r"fn must have shape \[4, 32\]"):
        mhc_head(torch.zeros(1, 4, 8), **weights(8))
    with pytest.raises(nybble.Error, match="norm_eps needs norm_weight"):
        mhc_head(torch.zeros(1, 4, 8), **weights(8, mixes=4), norm_eps=1e-6)
