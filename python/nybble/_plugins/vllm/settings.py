"""vLLM's options that cannot work with nybble's layers."""

from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from nybble._plugins.engines import VLLM


def check_settings(config: Any) -> None:
    """`config` is the VllmConfig."""
    offload, load_format = config.offload_config, config.load_config.load_format
    VLLM.refuse_any(
        {
            f"vLLM's build for {current_platform.device_name}": not current_platform.is_cuda(),
            "LoRA (--enable-lora)": config.lora_config is not None,
            "expert rebalancing (--enable-eplb)": config.parallel_config.enable_eplb,
            "offloading (--cpu-offload-gb)": offload.uva.cpu_offload_gb > 0,
            "offloading (--offload-group-size)": offload.prefetch.offload_group_size > 0,
            "weight updates (--weight-transfer-config)": config.weight_transfer_config is not None,
            "quantising again (--quantization-config)": config.model_config.quantization_config is not None,
            f"--load-format {load_format}": load_format in ("dummy", "sharded_state"),
            # The planner picks kernels by the number of tokens, and they sum in different orders.
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
    )
