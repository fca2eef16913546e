"""SGLang's options that cannot work with nybble's layers."""

from sglang.srt.arg_groups.overrides import resolved_view

from nybble._plugins.engines import SGLANG
from nybble_plugins import NAME


def check_settings(server_args: object) -> None:
    options = resolved_view(server_args)  # with what SGLang has derived from the flags
    backend, load_format = options.moe_runner_backend, options.load_format
    SGLANG.refuse_any(
        {
            f"this model or these flags, for which SGLang insists on {backend}": backend != NAME,
            f"--device {options.device}": options.device != "cuda",
            "LoRA (--enable-lora)": options.enable_lora or options.lora_paths,
            "expert rebalancing (--enable-eplb)": options.enable_eplb,
            "offloading (--cpu-offload-gb)": options.cpu_offload_gb > 0,
            "offloading (--offload-group-size)": options.offload_group_size > 0,
            "offloading (--enable-paged-experts)": options.enable_paged_experts,
            "offloading (--kt-weight-path)": options.kt_weight_path,
            "fetching weights from other ranks (--dwdp-size)": options.dwdp_size > 1,
            f"--weight-cache-mode {options.weight_cache_mode}": options.weight_cache_mode != "off",
            f"--load-format {load_format}": load_format
            in ("dummy", "sharded_state", "presharded", "flash_rl"),
            f"all-to-all kernels (--moe-a2a-backend {options.moe_a2a_backend})": (
                options.moe_a2a_backend not in (None, "none")
            ),
            # The planner picks kernels by the number of tokens, and they sum in different orders.
            "--enable-deterministic-inference": options.enable_deterministic_inference,
        }
    )
