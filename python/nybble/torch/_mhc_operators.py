"""The custom operators behind `_mhc`. They check their own arguments, so compiled code raises alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Error
from nybble.torch import _backward, _checks, _launch

STREAMS = 4
_MIXES = STREAMS * (2 + STREAMS)
_MOST_ITERATIONS = 1000
_WIDEST_ON_A_GPU = 16384
_LEAST_SINKHORN_EPS_ON_A_GPU = 1e-30
_FLOAT32 = torch.finfo(torch.float32)


class _Settings(NamedTuple):
    """In the order of the core's MhcSettings."""

    rms_eps: float
    hc_pre_eps: float
    hc_sinkhorn_eps: float = 0.0
    hc_post_mult_value: float = 2.0
    sinkhorn_repeat: int = 1
    eps_outside_sqrt: bool = False
    norm_eps: float = 0.0

    def checked(self) -> _core.MhcSettings:
        for name in ("rms_eps", "hc_pre_eps", "hc_sinkhorn_eps", "hc_post_mult_value", "norm_eps"):
            _check_not_negative(name, getattr(self, name))
        _check_iterations("sinkhorn_repeat", self.sinkhorn_repeat)
        return _core.MhcSettings(*self)


def _check_not_negative(name: str, value: float) -> None:
    if not 0 <= value <= _FLOAT32.max:
        raise Error(f"{name} must be finite and not negative, not {value}")


def _check_iterations(name: str, value: int) -> None:
    if not 1 <= value <= _MOST_ITERATIONS:
        raise Error(f"{name} must be from 1 to {_MOST_ITERATIONS}, not {value}")


def _check_sinkhorn_eps(name: str, value: float, device: torch.device) -> None:
    if device.type == "cuda" and 0 <= value < _LEAST_SINKHORN_EPS_ON_A_GPU:
        raise Error(f"{name} must be at least {_LEAST_SINKHORN_EPS_ON_A_GPU} on a GPU, not {value}")


@_launch.planner
def _plan(
    planner: _core.Planner, operation: Any, hidden: int, dtype: torch.dtype, *settings: _Settings
) -> Any:
    shape = _core.MhcShape(hidden, _launch.DTYPES[dtype])
    return operation(planner, _launch.MAX_TOKENS, shape, *(each.checked() for each in settings))


@_launch.planner
def _plan_sinkhorn(planner: _core.Planner, iterations: int, eps: float) -> _core.MhcSinkhorn:
    _check_not_negative("eps", eps)
    _check_iterations("sinkhorn_iters", iterations)
    return _core.MhcSinkhorn(planner, _launch.MAX_TOKENS, _Settings(0, eps, eps, 2, iterations).checked())


class _Call:
    """The arguments that go with one residual. It keeps any copies alive until the kernel is queued."""

    def __init__(self, residual: Tensor) -> None:
        _checks.dtype("residual", residual, _checks.FLOATS)
        if residual.dim() < 2 or residual.shape[-1] == 0:
            raise Error(f"residual must have shape [..., {STREAMS}, hidden], not {list(residual.shape)}")
        if residual.shape[-2] != STREAMS:
            raise Error(
                f"residual has shape {list(residual.shape)}, so {residual.shape[-2]} streams; "
                f"only {STREAMS} are supported"
            )
        if residual.is_cuda:
            _check_for_gpu(residual)
        self._residual = residual
        self._outer, self._hidden = residual.shape[:-2], residual.shape[-1]
        self._tokens = self._outer.numel()
        self._kept: list[Tensor] = []

    def rows(self, values: Tensor) -> _core.MatrixView:
        """A row for each token."""
        columns = values.shape[len(self._outer) :].numel()
        self._kept.append(_launch.as_rows(values, self._tokens, columns))
        return _launch.view(self._kept[-1])

    def mixing(self, post_mix: Tensor, combination: Tensor) -> _core.MhcMixing:
        return _core.MhcMixing(self.rows(post_mix), self.rows(combination))

    def post_inputs(self, x: Tensor, post_mix: Tensor, combination: Tensor) -> tuple[object, ...]:
        device, streams = self._residual.device, (*self._outer, STREAMS)
        _checks.argument("x", x, device, (self._residual.dtype,), (*self._outer, self._hidden))
        post_shape = streams if post_mix.dim() == len(streams) else (*streams, 1)
        _checks.argument("post_layer_mix", post_mix, device, (torch.float32,), post_shape)
        _checks.argument("comb_res_mix", combination, device, (torch.float32,), (*streams, STREAMS))
        return self.rows(x), self.rows(self._residual), self.mixing(post_mix, combination)

    def weights(
        self, fn: Tensor, scale: Tensor, base: Tensor, norm: Tensor | None, mixes: int = _MIXES
    ) -> _core.MhcWeights:
        device = self._residual.device
        _checks.argument("fn", fn, device, (torch.float32,), (mixes, STREAMS * self._hidden))
        dense = [_launch.as_dense(fn), *_scale_and_base(scale, base, device, mixes)]
        norm_row = None
        if norm is not None:
            _checks.argument("norm_weight", norm, device, _checks.FLOATS, (self._hidden,))
            dense.append(_launch.as_rows(norm, 1, self._hidden))
            norm_row = _launch.view(dense[-1])
        self._kept += dense
        given = (fn, scale, base, norm)
        if fn.is_cuda and any(
            a is not None and a.data_ptr() != b.data_ptr() for a, b in zip(given, dense, strict=False)
        ):
            fn.new_zeros(1)  # Kernels read weights while the previous kernel runs, so it must not be a copy.
        return _core.MhcWeights(dense[0].data_ptr(), dense[1].data_ptr(), dense[2].data_ptr(), norm_row)

    def run(self, operation: type, settings: list[_Settings], *arguments: object) -> None:
        device = self._residual.device
        planned = _plan(device, operation, self._hidden, self._residual.dtype, *settings)
        _launch.launch(planned, planned.run, device, self._tokens, *arguments)


def _check_for_gpu(residual: Tensor) -> None:
    """The planner would refuse these too, but could not name the argument."""
    if residual.dtype != torch.bfloat16:
        raise Error(f"residual must be torch.bfloat16 on a GPU, not {residual.dtype}")
    hidden, multiple = residual.shape[-1], _launch.GPU_ROW_ALIGNMENT // residual.element_size()
    if hidden % multiple:
        raise Error(f"residual must have a hidden size that {multiple} divides on a GPU, not {hidden}")
    if hidden > _WIDEST_ON_A_GPU:
        raise Error(f"residual must have a hidden size of at most {_WIDEST_ON_A_GPU} on a GPU, not {hidden}")


def _scale_and_base(scale: Tensor, base: Tensor, device: torch.device, mixes: int) -> tuple[Tensor, Tensor]:
    scale_shape = (3,) if mixes == _MIXES else (1,) if scale.dim() else ()
    _checks.argument("hc_scale", scale, device, (torch.float32,), scale_shape)
    _checks.argument("hc_base", base, device, (torch.float32,), (mixes,))
    return scale.contiguous(), base.contiguous()


# These allocate an operator's outputs, and so also serve as its fake, whatever the arguments' shapes.


def _new_collapsed(residual: Tensor, *others: object) -> Tensor:
    return residual.new_empty(residual.shape[:-2] + residual.shape[-1:])


def _new_pre_outputs(residual: Tensor, *others: object) -> tuple[Tensor, Tensor, Tensor]:
    post_mix, combination = (
        residual.new_empty((*residual.shape[:-2], STREAMS, columns), dtype=torch.float32)
        for columns in (1, STREAMS)
    )
    return post_mix, combination, _new_collapsed(residual)


def _new_residual(x: Tensor, residual: Tensor, *others: object) -> Tensor:
    return residual.new_empty(residual.shape)


def _new_post_pre_outputs(
    x: Tensor, residual: Tensor, *others: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _new_residual(x, residual), *_new_pre_outputs(residual)


def _new_sinkhorn_outputs(mixes: Tensor, *others: object) -> tuple[Tensor, Tensor, Tensor]:
    streams = (*mixes.shape[:-1], STREAMS)
    return mixes.new_empty(streams), mixes.new_empty(streams), mixes.new_empty((*streams, STREAMS))


@torch.library.custom_op("nybble::_mhc_pre", mutates_args=())
def pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm: Tensor | None,
    norm_eps: float,
    rms_eps: float,
    pre_eps: float,
    sinkhorn_eps: float,
    post_scale: float,
    iterations: int,
    eps_outside_sqrt: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _Call(residual)
    weights = call.weights(fn, scale, base, norm)
    _check_sinkhorn_eps("hc_sinkhorn_eps", sinkhorn_eps, residual.device)
    settings = _Settings(rms_eps, pre_eps, sinkhorn_eps, post_scale, iterations, eps_outside_sqrt, norm_eps)
    post_mix, combination, layer_input = _new_pre_outputs(residual)
    mixing = call.mixing(post_mix, combination)
    call.run(_core.MhcPre, [settings], call.rows(residual), weights, mixing, call.rows(layer_input))
    return post_mix, combination, layer_input


@torch.library.custom_op("nybble::_mhc_post", mutates_args=())
def post(x: Tensor, residual: Tensor, post_mix: Tensor, combination: Tensor) -> Tensor:
    call = _Call(residual)
    inputs = call.post_inputs(x, post_mix, combination)
    output = _new_residual(x, residual)
    call.run(_core.MhcPost, [], *inputs, call.rows(output))
    return output


@torch.library.custom_op("nybble::_mhc_post_pre", mutates_args=())
def post_pre(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    combination: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm: Tensor | None,
    norm_eps: float,
    rms_eps: float,
    pre_eps: float,
    sinkhorn_eps: float,
    post_scale: float,
    iterations: int,
    eps_outside_sqrt: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = _Call(residual)
    inputs = call.post_inputs(x, post_mix, combination)
    weights = call.weights(fn, scale, base, norm)
    _check_sinkhorn_eps("hc_sinkhorn_eps", sinkhorn_eps, residual.device)
    settings = _Settings(rms_eps, pre_eps, sinkhorn_eps, post_scale, iterations, eps_outside_sqrt, norm_eps)
    output, next_post_mix, next_combination, layer_input = _new_post_pre_outputs(x, residual)
    mixing = call.mixing(next_post_mix, next_combination)
    call.run(
        _core.MhcPostPre, [settings], *inputs, call.rows(output), weights, mixing, call.rows(layer_input)
    )
    return output, next_post_mix, next_combination, layer_input


@torch.library.custom_op("nybble::_mhc_head", mutates_args=())
def head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm: Tensor | None,
    norm_eps: float,
    rms_eps: float,
    pre_eps: float,
    eps_outside_sqrt: bool,
) -> Tensor:
    call = _Call(residual)
    weights = call.weights(fn, scale, base, norm, STREAMS)
    settings = _Settings(rms_eps, pre_eps, eps_outside_sqrt=eps_outside_sqrt, norm_eps=norm_eps)
    output = _new_collapsed(residual)
    call.run(_core.MhcHead, [settings], call.rows(residual), weights, call.rows(output))
    return output


@torch.library.custom_op("nybble::_mhc_sinkhorn", mutates_args=())
def sinkhorn(
    mixes: Tensor, scale: Tensor, base: Tensor, streams: int, iterations: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if streams != STREAMS:
        raise Error(f"hc_mult is {streams}; only {STREAMS} streams are supported")
    device, tokens = mixes.device, mixes.shape[:-1].numel()
    _checks.argument("mixes", mixes, device, (torch.float32,), (*mixes.shape[:-1], _MIXES))
    scale, base = _scale_and_base(scale, base, device, _MIXES)
    _check_sinkhorn_eps("eps", eps, device)
    planned = _plan_sinkhorn(device, iterations, eps)
    rows = _launch.as_rows(mixes, tokens, _MIXES)
    pre_mix, post_mix, combination = _new_sinkhorn_outputs(mixes)
    pre_rows, post_rows = (_launch.view(mix.view(tokens, STREAMS)) for mix in (pre_mix, post_mix))
    mixing = _core.MhcMixing(post_rows, _launch.view(combination.view(tokens, STREAMS * STREAMS)))
    arguments = (_launch.view(rows), scale.data_ptr(), base.data_ptr(), pre_rows, mixing)
    _launch.launch(planned, planned.run, device, tokens, *arguments)
    return pre_mix, post_mix, combination


pre.register_fake(_new_pre_outputs)
post.register_fake(_new_residual)
post_pre.register_fake(_new_post_pre_outputs)
head.register_fake(_new_collapsed)
sinkhorn.register_fake(_new_sinkhorn_outputs)
_backward.refuse_for(pre, post, post_pre, head, sinkhorn)
