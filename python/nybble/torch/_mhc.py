"""DeepSeek-V4's manifold-constrained hyper-connections, with SGLang's arguments.

A residual is [..., 4, hidden]: four streams for each token.
"""

import torch

from nybble import _arguments
from nybble._core import Error
from nybble.torch import _checks
from nybble.torch import _mhc_operators as operators


def mhc_pre(
    residual: torch.Tensor,
    fn: torch.Tensor,
    hc_scale: torch.Tensor,
    hc_base: torch.Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 1,
    n_splits_pre: int = 32,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float | None = None,
    eps_outside_sqrt: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Collapses the streams into a sublayer's input, and works out how `mhc_post` will mix them.

    Args:
        fn, hc_scale, hc_base: float32 [24, 4 * hidden], [3] and [24].
        n_splits, n_splits_pre: SGLang's tuning hints. They are not used.
        norm_weight: [hidden]. If given, RMSNorm with `norm_eps` is applied to the sublayer's input.
        eps_outside_sqrt: scale the projections by 1 / (RMS + rms_eps).

    Returns:
        post_layer_mix [..., 4, 1] and comb_res_mix [..., 4, 4] in float32, and layer_input [..., hidden].
    """
    _check_hints(n_splits=n_splits, n_splits_pre=n_splits_pre)
    outputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] = operators.pre(
        *_checks.tensors(residual=residual, fn=fn, hc_scale=hc_scale, hc_base=hc_base),
        *_norm(norm_weight, norm_eps),
        *_numbers(
            rms_eps=rms_eps,
            hc_pre_eps=hc_pre_eps,
            hc_sinkhorn_eps=hc_sinkhorn_eps,
            hc_post_mult_value=hc_post_mult_value,
        ),
        _arguments.integer("sinkhorn_repeat", sinkhorn_repeat),
        _arguments.flag("eps_outside_sqrt", eps_outside_sqrt),
    )
    return outputs


def mhc_post(
    x: torch.Tensor, residual: torch.Tensor, post_layer_mix: torch.Tensor, comb_res_mix: torch.Tensor
) -> torch.Tensor:
    """The new residual: stream j is post_layer_mix[j] · x + Σ comb_res_mix[i, j] · residual[i].

    Args:
        x: the sublayer's output, [..., hidden].
        post_layer_mix: float32 [..., 4, 1] or [..., 4].
        comb_res_mix: float32 [..., 4, 4].
    """
    output: torch.Tensor = operators.post(
        *_checks.tensors(x=x, residual=residual, post_layer_mix=post_layer_mix, comb_res_mix=comb_res_mix)
    )
    return output


def mhc_fused_post_pre(
    x: torch.Tensor,
    residual: torch.Tensor,
    post_layer_mix: torch.Tensor,
    comb_res_mix: torch.Tensor,
    fn: torch.Tensor,
    hc_scale: torch.Tensor,
    hc_base: torch.Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 1,
    tile_n: int = 1,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float | None = None,
    eps_outside_sqrt: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """`mhc_post`, then `mhc_pre` on its result. `n_splits` and `tile_n` are tuning hints, and are not used.

    Returns:
        The new residual, then what `mhc_pre` returns.
    """
    _check_hints(n_splits=n_splits, tile_n=tile_n)
    outputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] = operators.post_pre(
        *_checks.tensors(x=x, residual=residual, post_layer_mix=post_layer_mix, comb_res_mix=comb_res_mix),
        *_checks.tensors(fn=fn, hc_scale=hc_scale, hc_base=hc_base),
        *_norm(norm_weight, norm_eps),
        *_numbers(
            rms_eps=rms_eps,
            hc_pre_eps=hc_pre_eps,
            hc_sinkhorn_eps=hc_sinkhorn_eps,
            hc_post_mult_value=hc_post_mult_value,
        ),
        _arguments.integer("sinkhorn_repeat", sinkhorn_repeat),
        _arguments.flag("eps_outside_sqrt", eps_outside_sqrt),
    )
    return outputs


def mhc_head(
    residual: torch.Tensor,
    fn: torch.Tensor,
    hc_scale: torch.Tensor,
    hc_base: torch.Tensor,
    rms_eps: float = 1e-6,
    hc_pre_eps: float = 1e-6,
    eps_outside_sqrt: bool = False,
    *,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float | None = None,
) -> torch.Tensor:
    """Collapses the streams after the last layer into [..., hidden].

    `fn`, `hc_scale` and `hc_base` are float32 [4, 4 * hidden], [1] and [4]. The rest is as for `mhc_pre`.
    """
    if norm_weight is None and norm_eps is not None:  # SGLang's head means rms_eps by this name
        raise Error("norm_eps needs norm_weight; the epsilon of the streams' RMS is rms_eps")
    output: torch.Tensor = operators.head(
        *_checks.tensors(residual=residual, fn=fn, hc_scale=hc_scale, hc_base=hc_base),
        *_norm(norm_weight, norm_eps),
        *_numbers(rms_eps=rms_eps, hc_pre_eps=hc_pre_eps),
        _arguments.flag("eps_outside_sqrt", eps_outside_sqrt),
    )
    return output


def hc_split_sinkhorn(
    mixes: torch.Tensor,
    hc_scale: torch.Tensor,
    hc_base: torch.Tensor,
    hc_mult: int = 4,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From float32 `mixes` [..., 24], the weights pre [..., 4], post [..., 4] and comb [..., 4, 4]."""
    outputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] = operators.sinkhorn(
        *_checks.tensors(mixes=mixes, hc_scale=hc_scale, hc_base=hc_base),
        _arguments.integer("hc_mult", hc_mult),
        _arguments.integer("sinkhorn_iters", sinkhorn_iters),
        _arguments.number("eps", eps),
    )
    return outputs


def _check_hints(**hints: object) -> None:
    """They are unused, but an argument that lands in one by mistake must not vanish."""
    for name, hint in hints.items():
        if hint is not None:
            _arguments.integer(name, hint)


def _numbers(**values: object) -> list[float]:
    return [_arguments.number(name, value) for name, value in values.items()]


def _norm(weight: object, epsilon: object) -> tuple[torch.Tensor | None, float]:
    if weight is None:
        return None, 0.0
    if epsilon is None:
        raise Error("norm_eps must be given with norm_weight")
    return _checks.tensor("norm_weight", weight), _arguments.number("norm_eps", epsilon)
