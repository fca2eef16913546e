"""Puts nybble's methods into SGLang, in a process that was asked for them.

A runner back end is not enough: SGLang's FP4 methods repack the weights for kernels of their own, and most
ignore or refuse a back end that they do not know. The functions are wrapped directly, because SGLang's hook
registry only logs a failure, and skips a function that it has patched before.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED, LinearBase
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8MoE
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config, ModelOptMixedPrecisionConfig
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_model

from nybble._plugins import dialects
from nybble._plugins.audit import audit
from nybble._plugins.engines import SGLANG
from nybble._plugins.method import CANNOT_RELOAD
from nybble._plugins.sglang.methods import NybbleExpertsMethod, NybbleHeadMethod, NybbleLinearMethod
from nybble_plugins import NAME

_CONFIGS = (ModelOptFp4Config, ModelOptMixedPrecisionConfig, CompressedTensorsConfig, Mxfp4Config)
_DIALECTS = {
    "ModelOptFp4LinearMethod": dialects.MODELOPT,
    "ModelOptNvFp4A16LinearMethod": dialects.MODELOPT,
    "ModelOptNvFp4FusedMoEMethod": dialects.MODELOPT,
    "CompressedTensorsW4A16Fp4": dialects.COMPRESSED_NVFP4,
    "CompressedTensorsW4A4Fp4": dialects.COMPRESSED_NVFP4,
    "CompressedTensorsW4A16Nvfp4MoE": dialects.COMPRESSED_NVFP4,
    "CompressedTensorsW4A4Nvfp4MoE": dialects.COMPRESSED_NVFP4,
    "CompressedTensorsW4A16Mxfp4": dialects.COMPRESSED_MXFP4,
    "CompressedTensorsW4A16Mxfp4MoE": dialects.COMPRESSED_MXFP4,
    "Mxfp4MoEMethod": dialects.COMPRESSED_MXFP4,
}


@functools.cache
def install() -> None:
    for config in _CONFIGS:
        _wrap(config, "get_quant_method", _get_quant_method)
    for method in (Fp8MoEMethod, CompressedTensorsW8A8Fp8MoE):
        _wrap(method, "create_moe_runner", _create_fp8_runner)
    _wrap(loader, "_initialize_model", _initialize_model)
    WEIGHT_LOADER_V2_SUPPORTED.append(NybbleLinearMethod.__name__)
    moe.register_moe_runner_backend_name(NAME)  # Last: without it, SGLang refuses the name.


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        # A draft model may have another back end than its target, in the same process.
        if moe.get_moe_runner_backend().value != NAME:
            return original(*arguments, **named)
        return around(original, *arguments, **named)

    setattr(owner, name, wrapper)


def _with_backend(backend: object) -> AbstractContextManager[object]:
    backends = msgspec.structs.replace(moe.current_moe_backends(), runner_backend=backend)
    overriding: AbstractContextManager[object] = get_model().override(moe_backends=backends)
    return overriding


def _create_fp8_runner(own_method: Callable[..., None], *arguments: Any, **named: Any) -> None:
    """FP8 experts stay SGLang's, and make no runner for a back end that they do not know."""
    with _with_backend(moe.MoeRunnerBackend.TRITON):
        own_method(*arguments, **named)


def _get_quant_method(own_method: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    if not isinstance(layer, LinearBase | ParallelLMHead | FusedMoE):
        return own_method(config, layer, prefix)
    # Before Blackwell, ModelOpt's method for experts cannot even be made with any other back end.
    with _with_backend(moe.MoeRunnerBackend.MARLIN):
        method = own_method(config, layer, prefix)
    # That one class serves two dialects.
    known = {"Mxfp4MoEMethod": dialects.GPT_OSS} if isinstance(config, Mxfp4Config) else _DIALECTS
    dialect = dialects.dialect_of(SGLANG, known, method, layer, prefix)
    if dialect is None:
        return own_method(config, layer, prefix)
    if prefix.endswith("kv_b_proj"):
        SGLANG.refuse(f"{prefix}: SGLang's latent attention uses this weight itself, and cannot read FP4")
    vars(layer).pop("scheme", None)
    layer._derived_weight_cache_error = CANNOT_RELOAD  # SGLang's answer to a request to update weights
    if isinstance(layer, FusedMoE):
        return NybbleExpertsMethod(dialect, config, prefix)
    return (NybbleLinearMethod if isinstance(layer, LinearBase) else NybbleHeadMethod)(
        dialect, config, prefix
    )


def _initialize_model(own_function: Callable[..., Any], model_config: Any, *others: Any, **named: Any) -> Any:
    model = own_function(model_config, *others, **named)
    audit(SGLANG, model, model_config.quantization or "not quantised", model_config.is_draft_model)
    return model
