"""The ways to do mHC's post, pre and RMSNorm. A library is imported only by the process that times it."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

STREAMS = 4
MIXES = STREAMS * (2 + STREAMS)

_EPSILON = 1e-6
_POST_SCALE = 2.0
_ITERATIONS = 20
_SETTINGS = (_EPSILON, _EPSILON, _EPSILON, _POST_SCALE, _ITERATIONS)


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor
    post: Tensor
    comb: Tensor


class Weights(NamedTuple):
    projection: Tensor
    scale: Tensor
    base: Tensor
    norm: Tensor


Outputs = tuple[Tensor, ...]  # the new residual, post and comb, and the next sublayer's input
Step = Callable[[Inputs, Weights], Outputs]


def plain(inputs: Inputs, weights: Weights, precision: torch.dtype) -> Outputs:
    """The definition, with every output in `precision`. It goes on from the rounded new residual."""
    x, residual, post, comb = (part.to(precision) for part in inputs)
    projection, scale, base, norm = (part.to(precision) for part in weights)
    mixed = post * x[:, None] + (comb[..., None] * residual[:, :, None]).sum(1)
    streams = mixed.to(inputs.residual.dtype).to(precision)

    flat = streams.flatten(1)
    mixes = flat @ projection.T * _inverse_rms(flat)
    groups = slice(STREAMS), slice(STREAMS, 2 * STREAMS), slice(2 * STREAMS, MIXES)
    pre, post, comb = (mixes[:, group] * scale[index] + base[group] for index, group in enumerate(groups))
    comb = comb.view(-1, STREAMS, STREAMS).softmax(-1) + _EPSILON
    for dimension in [-2] + [-1, -2] * (_ITERATIONS - 1):
        comb = comb / (comb.sum(dimension, keepdim=True) + _EPSILON)
    collapsed = ((pre.sigmoid() + _EPSILON)[..., None] * streams).sum(1)
    return mixed, _POST_SCALE * post.sigmoid()[..., None], comb, collapsed * _inverse_rms(collapsed) * norm


def _inverse_rms(rows: Tensor) -> Tensor:
    return (rows.square().mean(-1, keepdim=True) + _EPSILON).rsqrt()


def _in_float32(inputs: Inputs, weights: Weights) -> Outputs:
    residual, post, comb, layer_input = plain(inputs, weights, torch.float32)
    return residual.bfloat16(), post, comb, layer_input.bfloat16()


# nybble's functions take SGLang's arguments, so these two serve both libraries.


def _fused(library: ModuleType, inputs: Inputs, weights: Weights) -> Outputs:
    *shared, norm = weights
    return tuple(
        library.mhc_fused_post_pre(*inputs, *shared, *_SETTINGS, norm_weight=norm, norm_eps=_EPSILON)
    )


def _post_then_pre(library: ModuleType, inputs: Inputs, weights: Weights) -> Outputs:
    *shared, norm = weights
    residual = library.mhc_post(*inputs)
    return residual, *library.mhc_pre(residual, *shared, *_SETTINGS, norm_weight=norm, norm_eps=_EPSILON)


def _nybble() -> dict[str, Step]:
    return {"fused": functools.partial(_fused, importlib.import_module("nybble.torch"))}


def _sglang() -> dict[str, Step]:
    library = importlib.import_module("sglang.kernels.ops.layernorm.mhc")

    def run(step: Step, deep_gemm: bool, inputs: Inputs, weights: Weights) -> Outputs:
        os.environ["SGLANG_OPT_DEEPGEMM_HC_PRENORM"] = str(int(deep_gemm))  # it is read at each call
        return step(inputs, weights)

    return {
        f"{form}, {product}": functools.partial(run, functools.partial(step, library), deep_gemm)
        for product, deep_gemm in (("TileLang alone", False), ("with DeepGEMM", True))
        for form, step in (("fused", _fused), ("post then pre", _post_then_pre))
    }


def _compiled() -> dict[str, Step]:
    # Several processes compile at once, and each would otherwise start a worker for every core.
    return {
        "stock": torch.compile(_in_float32, fullgraph=True, dynamic=False, options={"compile_threads": 1})
    }


class Contender(NamedTuple):
    package: str
    variants: Callable[[], dict[str, Step]]  # the report takes the fastest that gives the right output
    tolerance: float = 0.01


CONTENDERS = {
    "nybble": Contender("nybble", _nybble, tolerance=0.004),
    "sglang": Contender("sglang", _sglang),
    "torch.compile": Contender("torch", _compiled),
}
