"""SGLang's config parsing, create_weights and load_weights, as on an H100 but with tensors on the CPU."""

import importlib.util
import os
import tempfile
from pathlib import Path

import common
import torch

MODELS = {"glm4_moe", "glm4_moe_nextn", "gpt_oss", "granitemoe", "llama"}
MODELS |= {"qwen3", "qwen3_5", "qwen3_5_text", "qwen3_moe", "qwen3_next"}


def pretend_to_have_a_gpu():
    common.stub("IPython", "gguf", "llguidance", "numba", "openai_harmony", "scipy", "sentencepiece")
    common.stub("sgl_kernel", "soundfile", "tiktoken", "vllm", "xgrammar")
    importlib.import_module("xgrammar").StructuralTag = dict  # pydantic needs a type
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({path.stem for path in models.iterdir()} - MODELS)

    from sglang.srt.layers.quantization import QUANTIZATION_METHODS
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    torch.cuda.get_device_properties = lambda *device: common.H100
    QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config  # It is listed only where there is a GPU.


def main(scratch):
    pretend_to_have_a_gpu()
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
    init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
    initialize_model_parallel(backend="gloo")

    def load(folder):
        loader, config = DefaultModelLoader(LoadConfig()), ModelConfig(folder)
        model = common.filled_with_nan(
            loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
        )
        loader.load_weights_only(model, loader._get_all_weights(config, model), torch.device("cpu"))
        return model

    common.load_each(load)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
