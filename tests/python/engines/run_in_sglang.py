"""SGLang's arguments, plug-in loader, models and weight loader, as on an H100 but with tensors on the CPU."""

import argparse
import contextlib
import functools
import logging
from unittest import mock

import load_in_sglang
import running
import torch


def add_gated(x, gate, shared_output, output, **named):
    """In place of a Triton kernel."""
    output += (x @ gate).sigmoid()[:, None] * shared_output


class Sglang:
    def __init__(self):
        load_in_sglang.pretend_to_have_a_gpu()
        from sglang.srt.distributed import parallel_state
        from sglang.srt.layers.moe.token_dispatcher import standard
        from sglang.srt.model_loader import loader, post_load
        from sglang.srt.models import glm4_moe, qwen2_moe
        from sglang.srt.plugins import load_plugins

        # Only on a GPU does GLM leave its routing scale, and its shared expert, to the experts' method.
        glm4_moe._is_cuda, glm4_moe.get_stream = True, lambda name: None
        qwen2_moe.fused_gate_sigmoid_mul_add = add_gated
        parallel_state.init_model_parallel_group = functools.partial(
            parallel_state.init_model_parallel_group, use_pynccl=False, use_custom_allreduce=False
        )
        parallel_state.is_shm_available = lambda *arguments: False
        standard.get_device = lambda: "cpu"
        loader.device_loading_context = post_load.stage_module_for_post_load  # which it skips on the CPU
        self.contexts = contextlib.ExitStack()
        self.parallel_state = parallel_state
        load_plugins()
        logging.basicConfig(level=logging.INFO)  # as its scheduler does

    def configure(self, checkpoint, flags):
        from sglang.srt import runtime_context
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.layers.moe import initialize_moe_config, utils
        from sglang.srt.model_loader.loader import DefaultModelLoader, resolve_model_shared_experts
        from sglang.srt.server_args import ServerArgs

        self.contexts.close()
        self.parallel_state.destroy_model_parallel()
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        parsed = parser.parse_args(["--model-path", checkpoint, "--device", "cuda", *flags])
        ranks = runtime_context.SpawnRanks(world_rank=running.RANK)
        runtime_context.publish(ServerArgs.from_cli_args(parsed), role="test", ranks=ranks)
        initialize_moe_config()
        self.parallel_state.init_distributed_environment(
            running.RANKS, running.RANK, running.STORE, 0, "gloo"
        )
        self.parallel_state.initialize_model_parallel(backend="gloo")
        configs = {"model_config": ModelConfig(checkpoint), "device_config": DeviceConfig("cpu")}
        # As the model runner does.
        scope = runtime_context.get_model().override
        self.contexts.enter_context(scope(moe_backends=utils.moe_backends_from_flags()))
        shared_experts = resolve_model_shared_experts(configs["model_config"], LoadConfig())
        self.contexts.enter_context(scope(shared_experts=shared_experts))
        return DefaultModelLoader(LoadConfig()), configs

    def construct(self, checkpoint, flags):
        loader, configs = self.configure(checkpoint, flags)
        return loader.construct_model(**configs)

    def load(self, checkpoint, flags):
        loader, configs = self.configure(checkpoint, flags)
        return loader.load_model(**configs)

    def load_draft(self, target, checkpoint):
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader.loader import DefaultModelLoader

        draft = DefaultModelLoader(LoadConfig()).load_model(
            model_config=ModelConfig(checkpoint, is_draft_model=True), device_config=DeviceConfig("cpu")
        )
        with mock.patch.object(torch.cuda, "synchronize"):
            draft.set_embed_and_head(*target.get_embed_and_head())
        return functools.partial(self.head, draft)

    def reload(self, model):
        from sglang.srt.model_executor.model_runner_components import weight_updater

        if refusal := weight_updater._unsupported_derived_weight_cache_error(model):
            raise RuntimeError(refusal)

    def make_experts(self, model, **options):
        from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

        FusedMoE(**options, layer_id=0, quant_config=model.quant_config)

    def make_linear(self, model, *sizes, prefix):
        from sglang.srt.layers.linear import ColumnParallelLinear

        ColumnParallelLinear(*sizes, prefix=prefix, quant_config=model.quant_config)

    def feed_forward(self, block, x):
        output = block(x)
        torch.distributed.all_reduce(output)  # SGLang's decoder layers do that, not their blocks.
        return output

    def head(self, model, x):
        return model.logits_processor._compute_lm_head(x, model.lm_head)


if __name__ == "__main__":
    running.run_jobs(Sglang())
