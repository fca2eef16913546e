"""nybble.torch's mHC functions against transformers' modules and a float64 form of the definition."""

import inspect
import math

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
from torch_layers import random

TOLERANCE = 0.004
NUMBERS = {
    "rms_eps": 1e-6,
    "hc_pre_eps": 1e-6,
    "hc_sinkhorn_eps": 1e-6,
    "hc_post_mult_value": 2.0,
    "sinkhorn_repeat": 20,
}


def weights(hidden, mixes=24, sharpness=1.0):
    return {
        "fn": random(mixes, 4 * hidden, seed=1) / math.sqrt(4 * hidden),
        "hc_scale": sharpness * torch.tensor([0.7, 1.3, 2.1][: 3 if mixes == 24 else 1]),
        "hc_base": random(mixes, seed=2),
    }


def norm(hidden):
    return {"norm_weight": (1 + random(hidden, seed=3) / 2).bfloat16(), "norm_eps": 1e-5}


def post_inputs(outer, hidden, dtype=torch.bfloat16):
    """The streams differ in size and the mixing is far from symmetric, so a transposition shows."""
    return {
        "x": random(*outer, hidden, seed=4).to(dtype),
        "residual": (random(*outer, 4, hidden, seed=5) * torch.tensor([[0.5], [1], [2], [4]])).to(dtype),
        "post_layer_mix": 2 * random(*outer, 4, 1, seed=6).sigmoid(),
        "comb_res_mix": (3 * random(*outer, 4, 4, seed=7)).softmax(-1),
    }


def exact_post(x, residual, post_layer_mix, comb_res_mix):
    mixed = torch.einsum("...ij,...ih->...jh", comb_res_mix.double(), residual.double())
    return post_layer_mix.double() * x.double().unsqueeze(-2) + mixed


def exact_mixing(mixes, scale, base, pre_eps, sinkhorn_eps, post_scale, iterations):
    logits = mixes.double() * scale.double().repeat_interleave(torch.tensor([4, 4, 16])) + base.double()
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
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def assert_equal(actual, expected):
    assert all(torch.equal(got, wanted) for got, wanted in zip(actual, expected, strict=True))


def transformers_pre(residual, fn, hc_scale, hc_base, norm_weight, norm_eps):
    hidden = residual.shape[-1]
    connection = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=hidden))
    connection.load_state_dict({"fn": fn, "scale": hc_scale, "base": hc_base})
    layer_norm = DeepseekV4RMSNorm(hidden, norm_eps)
    layer_norm.load_state_dict({"weight": norm_weight})
    with torch.no_grad():
        post, comb, collapsed = connection(residual[None])
        return post[0].unsqueeze(-1), comb[0], layer_norm(collapsed[0].float())


@pytest.mark.parametrize("sharpness", [1, 300], ids=["usual logits", "huge logits"])
@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [*((tokens, 4096) for tokens in (0, 1, 2, 8, 32, 33, 384)), (33, 7168), (8192, 128), (5, 3)],
)
def test_fused_agrees_with_transformers_and_float64(tokens, hidden, sharpness):
    inputs, parameters = post_inputs([tokens], hidden), weights(hidden, sharpness=sharpness)
    residual, *outputs = mhc_fused_post_pre(**inputs, **parameters, **NUMBERS, **norm(hidden))
    assert [output.dtype for output in outputs] == [torch.float32, torch.float32, torch.bfloat16]
    assert_close([residual], [exact_post(**inputs)])
    assert_close(outputs, exact_pre(residual, *parameters.values(), *NUMBERS.values(), **norm(hidden)))
    assert_close(outputs, transformers_pre(residual, **parameters, **norm(hidden)))
    assert torch.equal(residual, mhc_post(**inputs))
    assert_equal(outputs, mhc_pre(residual, **parameters, **NUMBERS, **norm(hidden)))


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_head_agrees_with_transformers(dtype):
    residual, parameters = post_inputs([2, 7], 200, dtype)["residual"], weights(200, mixes=4)
    head = DeepseekV4HyperHead(DeepseekV4Config(hidden_size=200)).requires_grad_(False)
    head.load_state_dict({f"hc_{name.removeprefix('hc_')}": value for name, value in parameters.items()})
    collapsed = mhc_head(residual, **parameters)
    assert collapsed.dtype == dtype
    assert_close([collapsed], [head(residual)])
    normed = torch.rms_norm(head(residual).float(), [200], norm(200)["norm_weight"].float(), 1e-5)
    assert_close([mhc_head(residual, **parameters, **norm(200))], [normed])


@pytest.mark.parametrize("size", [1, 1e4, 1e30])
@pytest.mark.parametrize("outer", [(2, 5), (1, 0), ()])
def test_split_sinkhorn(outer, size):
    mixes, (_, scale, base) = size * random(*outer, 24), weights(8).values()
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


def test_any_strides_give_the_same_result():
    arguments = {**post_inputs([6], 40), **weights(40), **norm(40), **NUMBERS}
    expected = mhc_fused_post_pre(**arguments)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            scattered = torch.stack([value, value.flip(0)], dim=-1)[..., 0]
            spaced = torch.stack([value, value.flip(0)], dim=1)[:, 0]
            for strided in (scattered, spaced):
                assert_equal(mhc_fused_post_pre(**{**arguments, name: strided}), expected)
    copies = arguments["x"].unsqueeze(1).expand(-1, 4, -1)  # the first layer's residual
    assert_equal(mhc_pre(copies, **weights(40), **NUMBERS), mhc_pre(copies.clone(), **weights(40), **NUMBERS))


def test_a_nan_token_harms_no_other():
    inputs, rest = post_inputs([9], 64), {**weights(64), **NUMBERS, **norm(64)}
    clean = mhc_fused_post_pre(**inputs, **rest)
    inputs["x"][4, 7] = math.nan
    others = torch.arange(9) != 4
    outputs = mhc_fused_post_pre(**inputs, **rest)
    assert_equal([output[others] for output in outputs], [output[others] for output in clean])
    assert outputs[3][4].isnan().all()


def test_torch_compile():
    parameters, head, layer_norm = weights(64), weights(64, mixes=4), norm(64)

    def model(residual):
        *mixing, x = mhc_pre(residual, **parameters, **NUMBERS)
        residual, *mixing, x = mhc_fused_post_pre(x, residual, *mixing, **parameters, **NUMBERS, **layer_norm)
        x = mhc_head(mhc_post(x, residual, *mixing), **head)
        return x, *hc_split_sinkhorn(x[:, :24].float(), parameters["hc_scale"], parameters["hc_base"])

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 40):
        residual = post_inputs([tokens], 64)["residual"].requires_grad_()
        assert_equal(compiled(residual), model(residual))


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
