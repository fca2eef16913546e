"""nybble's methods, as vLLM calls them."""

from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method

from nybble._plugins.dialects import GPT_OSS, Dialect
from nybble._plugins.engines import VLLM
from nybble._plugins.experts import GPT_OSS_ALPHA, Activation, ExpertsMethod
from nybble._plugins.linear import HeadMethod, LinearMethod

_GPT_OSS_LIMIT = 7.0


@register_weight_loader_v2_supported_method
class NybbleLinearMethod(LinearMethod, LinearMethodBase):
    engine = VLLM
    parameter_classes = parameter


class NybbleHeadMethod(HeadMethod, NybbleLinearMethod):
    pass


class NybbleExpertsMethod(ExpertsMethod, FusedMoEMethodBase):
    engine = VLLM
    bias = "bias"
    topk_indices_dtype = torch.int32  # Any other would be converted.

    def __init__(self, dialect: Dialect, quant_config: Any, name: str, moe_config: Any) -> None:
        ExpertsMethod.__init__(self, dialect, quant_config, name)
        FusedMoEMethodBase.__init__(self, moe_config)
        if dialect is GPT_OSS:
            self.weight_dtype = "gpt_oss_mxfp4"  # Its loader asks.

    def _activation(self, layer: Any) -> Activation:
        name = layer.activation.value
        known = ("silu", "swigluoai", "swigluoai_uninterleave")
        features = {
            f"the {name} activation": name not in known,
            "routing weights on the experts' input": layer.apply_router_weight_on_input,
            f"biases on {self.dialect.name} experts": self.moe.has_bias and self.dialect is not GPT_OSS,
            # Not with the other flags, since a draft's plain experts may have a back end of their own.
            f"--moe-backend {self.moe.moe_backend}": self.moe.moe_backend != "auto",
            "shared experts among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            "all-to-all kernels (expert parallelism with data or sequence parallelism)": (
                self.moe.moe_parallel_config.use_all2all_kernels
            ),
        }
        VLLM.refuse_any(features, self.name)
        limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        if name == "swigluoai":  # vLLM fixes its constants.
            return Activation(_GPT_OSS_LIMIT, GPT_OSS_ALPHA, 1.0, alternates=True)
        if name == "swigluoai_uninterleave":
            return Activation(limit, 1.0 if alpha is None else alpha, beta or 0.0)
        return Activation(limit, alpha, beta)

    def _expert_map(self, layer: Any) -> list[int] | None:
        return None if layer.expert_map is None else list(layer.expert_map.tolist())

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: object
    ) -> tuple[int, int]:
        return hidden_size, self._padded(intermediate_size_per_partition)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: object,
    ) -> torch.Tensor:
        """x [tokens, hidden], and the routing [tokens, top_k] → this rank's share of [tokens, hidden]."""
        output: torch.Tensor = layer.nybble.experts(x.contiguous(), topk_ids, topk_weights)
        return output
