"""DeepSeek-V4's decoder layer and head on the mHC kernels.

A module keeps its parameters and hooks, and only its class changes, so the model saves and loads as before.
The kernels' float32 weights are widened once, in place, which is how transformers loads them too.
"""

from typing import Any

import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4DecoderLayer,
    DeepseekV4HyperConnection,
    DeepseekV4HyperHead,
    DeepseekV4RMSNorm,
    DeepseekV4UnweightedRMSNorm,
)

from nybble._core import Error
from nybble.torch import mhc_fused_post_pre, mhc_head, mhc_post, mhc_pre

_POST_SCALE = 2.0
_STOCK_CLASSES = (
    DeepseekV4DecoderLayer,
    DeepseekV4HyperConnection,
    DeepseekV4HyperHead,
    DeepseekV4RMSNorm,
    DeepseekV4UnweightedRMSNorm,
)


class FusedDecoderLayer(DeepseekV4DecoderLayer):
    """Its input and output are whole residuals, as `output_hidden_states` expects of every layer."""

    def forward(
        self, hidden_states: torch.Tensor, input_ids: torch.Tensor | None = None, **kwargs: Any
    ) -> torch.Tensor:
        if not _kernels_take(hidden_states):
            return super().forward(hidden_states, input_ids, **kwargs)
        attention_norm, mlp_norm = self.input_layernorm, self.post_attention_layernorm
        post, comb, collapsed = mhc_pre(hidden_states, **_pre_arguments(self.attn_hc, attention_norm))
        attended, _ = self.self_attn(_as_norm_gives(collapsed, attention_norm), **kwargs)
        hidden_states, post, comb, collapsed = mhc_fused_post_pre(
            *_promoted(attended, hidden_states), post, comb, **_pre_arguments(self.ffn_hc, mlp_norm)
        )
        output = self.mlp(_as_norm_gives(collapsed, mlp_norm), input_ids=input_ids)
        return mhc_post(*_promoted(output, hidden_states), post, comb)


class FusedHyperHead(DeepseekV4HyperHead):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _collapse(self, x) if _kernels_take(x) else super().forward(x)


def _kernels_take(residual: torch.Tensor) -> bool:
    """In a bf16 model with float32 norms, a layer that was left hands on a float32 residual."""
    return not residual.is_cuda or residual.dtype == torch.bfloat16


def _collapse(head: DeepseekV4HyperHead, residual: torch.Tensor) -> torch.Tensor:
    fn, scale, base = head.hc_fn.float(), head.hc_scale.float(), head.hc_base.float()
    return mhc_head(residual, fn, scale, base, head.input_norm.eps, head.eps)


def _pre_arguments(connection: Any, norm: Any) -> dict[str, Any]:
    return {
        "fn": connection.fn.float(),
        "hc_scale": connection.scale.float(),
        "hc_base": connection.base.float(),
        "rms_eps": connection.input_norm.eps,
        "hc_pre_eps": connection.hc_eps,
        "hc_sinkhorn_eps": connection.hc_eps,
        "hc_post_mult_value": _POST_SCALE,
        "sinkhorn_repeat": connection.hc_sinkhorn_iters,
        "norm_weight": norm.weight,
        "norm_eps": norm.variance_epsilon,
    }


# transformers may keep norms in float32 in a bf16 model. These two follow its promotion of dtypes.


def _as_norm_gives(normalized: torch.Tensor, norm: Any) -> torch.Tensor:
    return normalized.to(torch.promote_types(normalized.dtype, norm.weight.dtype))


def _promoted(output: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """But on a GPU the residual stays bf16, since the kernels there take nothing else."""
    dtype = residual.dtype if residual.is_cuda else torch.promote_types(output.dtype, residual.dtype)
    return output.to(dtype), residual.to(dtype)


def has_hyper_connections(module: torch.nn.Module) -> bool:
    return isinstance(module, DeepseekV4DecoderLayer | DeepseekV4HyperHead)


def bypassed_modules(module: Any) -> list[torch.nn.Module]:
    """The descendants that `module` will no longer call."""
    if isinstance(module, DeepseekV4HyperHead):
        return [module.input_norm]
    children = (module.attn_hc, module.ffn_hc, module.input_layernorm, module.post_attention_layernorm)
    return [descendant for child in children for descendant in child.modules()]


def fuse(module: Any, dtype: torch.dtype) -> str:
    """Says what now runs, or raises why nothing can. A call on no tokens finds out what a real one would."""
    if isinstance(module, FusedDecoderLayer | FusedHyperHead):
        raise Error("already on nybble's kernels")
    for part in (module, *bypassed_modules(module)):
        if type(part) not in _STOCK_CLASSES:
            raise Error(f"{type(part).__name__} is not transformers' own class, and may compute otherwise")
    if isinstance(module, DeepseekV4HyperHead):
        _collapse(module, _no_tokens(module.hc_fn, module.hc_mult, dtype))
        module.float()
        module.__class__ = FusedHyperHead
        return "mhc_head"
    residual = _no_tokens(module.attn_hc.fn, module.attn_hc.hc_mult, dtype)
    post, comb, x = mhc_pre(residual, **_pre_arguments(module.attn_hc, module.input_layernorm))
    mlp_arguments = _pre_arguments(module.ffn_hc, module.post_attention_layernorm)
    mhc_fused_post_pre(x, residual, post, comb, **mlp_arguments)
    mhc_post(x, residual, post, comb)
    module.attn_hc.float()
    module.ffn_hc.float()
    module.__class__ = FusedDecoderLayer
    return "mhc_pre, mhc_fused_post_pre and mhc_post, with both norms"


def _no_tokens(projection: torch.Tensor, streams: int, dtype: torch.dtype) -> torch.Tensor:
    return projection.new_empty((0, streams, projection.shape[1] // streams), dtype=dtype)
