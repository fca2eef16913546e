"""nybble's methods, as SGLang calls them."""

from typing import Any

import torch
from sglang.srt.layers import parameter
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import resolve_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase

from nybble._plugins.dialects import GPT_OSS
from nybble._plugins.engines import SGLANG
from nybble._plugins.experts import Activation, ExpertsMethod
from nybble._plugins.linear import HeadMethod, LinearMethod
from nybble_plugins import NAME


class NybbleLinearMethod(LinearMethod, LinearMethodBase):
    engine = SGLANG
    parameter_classes = parameter

    def apply_into(
        self, layer: Any, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return output.copy_(self.apply(layer, x, bias))


class NybbleHeadMethod(HeadMethod, NybbleLinearMethod):
    pass


class NybbleExpertsMethod(ExpertsMethod, FusedMoEMethodBase):
    engine = SGLANG
    bias = "weight_bias"

    def _activation(self, layer: Any) -> Activation:
        config = layer.moe_runner_config
        alpha = config.gemm1_alpha
        features = {
            f"the {config.activation} activation": config.activation != "silu",
            "experts without a gate": not config.is_gated,
            "a limit that follows the SiLU": alpha is None and config.gemm1_clamp_limit is not None,
            "routing weights on the experts' input": config.apply_router_weight_on_input,
            f"biases on {self.dialect.name} experts": layer.with_bias and self.dialect is not GPT_OSS,
            "keeping the experts' outputs apart": config.no_combine or config.no_combine_rows,
        }
        SGLANG.refuse_any(features, self.name)
        if alpha is None:
            alternates = getattr(layer, "inference_moe_w13_interleaved", False)
            return Activation(config.swiglu_limit, alternates=alternates)
        beta = 1.0 if config.gemm1_beta is None else config.gemm1_beta
        return Activation(config.gemm1_clamp_limit, alpha, beta, config.gate_up_interleaved)

    def _expert_map(self, layer: Any) -> list[int] | None:
        """SGLang's ids are local already. The map tells the planner what share of them are for this rank."""
        held, elsewhere = layer.num_local_experts, layer.num_experts - layer.num_local_experts
        return [*range(held), *[-1] * elsewhere] if elsewhere else None

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """A runner lets several methods share a kernel's launcher. `apply` needs none."""

    def get_moe_runner_backend(self, layer: Any) -> Any:
        return resolve_moe_runner_backend(NAME)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """Hidden states [tokens, hidden], and the routing [tokens, top_k] → this rank's share of the sum."""
        routing = dispatch_output.topk_output
        weights, factor = routing.topk_weights, layer.moe_runner_config.routed_scaling_factor
        if factor not in (None, 1) and not layer.should_fuse_routed_scaling_factor_in_topk:
            weights = weights * factor
        x = dispatch_output.hidden_states.contiguous()
        return StandardCombineInput(layer.nybble.experts(x, routing.topk_ids, weights))
