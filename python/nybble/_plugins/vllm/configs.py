"""vLLM's own configs, with nybble's methods for the FP4 layers.

They are subclasses with the same `get_name`, because models and loaders test both the type and the name.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import base_loader

from nybble._plugins import dialects
from nybble._plugins.audit import audit
from nybble._plugins.engines import VLLM
from nybble._plugins.vllm.methods import NybbleExpertsMethod, NybbleHeadMethod, NybbleLinearMethod
from nybble._plugins.vllm.settings import check_settings
from nybble_plugins import NAME

_DIALECTS = {
    "ModelOptNvFp4FusedMoE": dialects.MODELOPT,
    "ModelOptNvFp4LinearMethod": dialects.MODELOPT,
    "ModelOptNvFp4W4A16LinearMethod": dialects.MODELOPT,
    "CompressedTensorsW4A4Fp4": dialects.COMPRESSED_NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": dialects.COMPRESSED_NVFP4,
    "CompressedTensorsW4A4Mxfp4": dialects.COMPRESSED_MXFP4,
    "CompressedTensorsW4A8Mxfp4": dialects.COMPRESSED_MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": dialects.COMPRESSED_MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": dialects.COMPRESSED_MXFP4,
    "PackedMxfp4MoEMethod": dialects.COMPRESSED_MXFP4,
    "GptOssMxfp4MoEMethod": dialects.GPT_OSS,
}


class _OnNybble:
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        own_method = super().get_quant_method  # type: ignore[misc]
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return own_method(layer, prefix)
        check_settings(get_current_vllm_config())
        _audit_loaded_models()
        with _without_choosing_kernels():
            method = own_method(layer, prefix)
        known = _DIALECTS
        # In 0.36, this one class serves all of ModelOpt's formats.
        if type(method).__name__ == "ModelOptLinearMethod" and method.spec.weight == modelopt.kNvfp4Static:
            known = {"ModelOptLinearMethod": dialects.MODELOPT}
        dialect = dialects.dialect_of(VLLM, known, method, layer, prefix)
        if dialect is None:
            return own_method(layer, prefix)
        vars(layer).pop("scheme", None)
        if isinstance(layer, RoutedExperts):
            return NybbleExpertsMethod(dialect, self, prefix, layer.moe_config)
        return (NybbleLinearMethod if isinstance(layer, LinearBase) else NybbleHeadMethod)(
            dialect, self, prefix
        )


@functools.cache
def _audit_loaded_models() -> None:
    """vLLM shows a config one layer at a time, and has no hook for the whole model."""
    own_function = base_loader.process_weights_after_loading

    def after_loading(model: Any, model_config: Any, *others: Any, **named: Any) -> None:
        if model_config.quantization == NAME:
            checkpoint = model_config.model_arch_config.quantization_config["quant_method"]
            audit(VLLM, model, checkpoint, model_config.runner_type == "draft")
        own_function(model, model_config, *others, **named)

    base_loader.process_weights_after_loading = after_loading


def _without_choosing_kernels() -> AbstractContextManager[object]:
    """Or vLLM picks a back end of its own for the method that is dropped, and logs that it is in use."""
    try:
        from vllm.model_executor.layers.quantization.online import requantization
    except ImportError:  # 0.26
        return nullcontext()
    skipping: AbstractContextManager[object] = requantization.skip_checkpoint_backend_selection()
    return skipping


class ModelOptConfig(_OnNybble, modelopt.ModelOptNvFp4Config):
    pass


class MixedModelOptConfig(_OnNybble, modelopt.ModelOptMixedPrecisionConfig):
    pass


class CompressedTensorsConfig(_OnNybble, compressed_tensors.CompressedTensorsConfig):
    pass


class GptOssConfig(_OnNybble, mxfp4.GptOssMxfp4Config):
    pass


def from_checkpoint(settings: dict[str, Any]) -> Any:
    """`settings` is config.json's `quantization_config`, or else hf_quant_config.json."""
    method = settings.get("quant_method", "")
    if method.startswith("modelopt"):
        details = settings.get("quantization", settings)
        algorithm = str(details.get("quant_algo")).upper()
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            return ModelOptConfig.from_config(settings)
        layers = details.get("quantized_layers", {}).values()
        if algorithm == "MIXED_PRECISION" and not layers:  # vLLM opens that file only for its own method.
            VLLM.refuse(
                "the checkpoint lists its layers only in hf_quant_config.json; "
                "copy quantized_layers from there into config.json's quantization_config"
            )
        if algorithm == "MIXED_PRECISION" and any("NVFP4" in layer["quant_algo"].upper() for layer in layers):
            return MixedModelOptConfig.from_config(settings)
        method = f"ModelOpt's {algorithm}"
    elif method == "compressed-tensors":
        weights = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        if any((weight.get("type"), weight.get("num_bits")) == ("float", 4) for weight in weights):
            return CompressedTensorsConfig.from_config(settings)
        method = "compressed-tensors without FP4 weights"
    elif method in ("mxfp4", "gpt_oss_mxfp4"):
        return GptOssConfig.from_config(settings)
    VLLM.refuse(f"the checkpoint is {method}, and nybble reads only {dialects.SUPPORTED}")
