"""vLLM's config parsing, create_weights and load_weights, as on an H100 but with tensors on the CPU."""

import os
import tempfile
from unittest.mock import MagicMock

import common
import torch


def pretend_to_have_a_gpu():
    compiled = (
        "_C",
        "_C_stable_libtorch",
        "_moe_C_stable_libtorch",
        "vllm_flash_attn",
        "third_party.deep_gemm",
    )
    common.stub(*(f"vllm.{name}" for name in compiled))
    common.stub("anthropic", "cv2", "llguidance", "mcp", "mistral_common", "numba", "openai_harmony")
    common.stub("oss_harmony", "outlines_core", "xgrammar")
    torch.ops._C = torch.ops._moe_C = MagicMock()
    torch.library.register_fake = MagicMock()

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Hopper(NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        simple_compile_backend = "eager"

        @classmethod
        def is_pin_memory_available(cls):
            return False

        @classmethod
        def get_device_communicator_cls(cls):
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    torch.cuda.get_device_properties = lambda *device: common.H100
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    vllm.platforms.current_platform = Hopper()

    from vllm.triton_utils import triton
    from vllm.utils import platform_utils, torch_utils

    platform_utils.is_pin_memory_available.cache_clear()
    torch_utils.PIN_MEMORY = False  # Both were settled before the platform was replaced.

    triton.Config = MagicMock()  # The hybrids' kernels read theirs as they are imported.


def main(scratch):
    os.environ["VLLM_CACHE_ROOT"] = scratch
    pretend_to_have_a_gpu()
    from vllm.config import DeviceConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry
    from vllm.utils.torch_utils import set_default_torch_dtype

    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would not have the stubs.
    init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")

    def load(folder):
        model_config = ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True)
        config = VllmConfig(model_config=model_config, device_config=DeviceConfig("cpu"))
        with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
            ensure_model_parallel_initialized(1, 1)
            model = common.filled_with_nan(initialize_model(config))
            DefaultModelLoader(LoadConfig(use_tqdm_on_load=False)).load_weights(model, model_config)
        return model

    common.load_each(load)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
