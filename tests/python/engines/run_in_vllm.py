"""vLLM's arguments, plug-in loader, models and weight loader, as on an H100 but with tensors on the CPU.

Plain torch stands in for vLLM's compiled attention, router product and top-k.
"""

import contextlib
import os
import pickle

import common
import load_in_vllm
import running
import torch


def causal_attention(attention, q, k, v, *others, **named):
    """q, k and v are [tokens, heads · dimension]."""
    dtype, groups = q.dtype, attention.num_heads // attention.num_kv_heads
    q, k, v = (part.float().reshape(len(part), -1, attention.head_size).transpose(0, 1) for part in (q, k, v))
    scores = q @ k.repeat_interleave(groups, 0).mT * attention.impl.scale
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    scores.masked_fill_((distance < 0) | (distance >= (attention.sliding_window or torch.inf)), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if (sinks := getattr(attention.impl, "sinks", None)) is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return ((scores - total).exp() @ v.repeat_interleave(groups, 0)).transpose(0, 1).flatten(1).to(dtype)


def topk_softmax(weights, ids, unused, logits, renormalize=False, *others, **named):
    scores, chosen = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(scores / scores.sum(-1, keepdim=True) if renormalize else scores)
    ids.copy_(chosen)


def replace_compiled_kernels():
    os.environ |= {"VLLM_CACHE_ROOT": str(running.FOLDER), "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    load_in_vllm.pretend_to_have_a_gpu()
    common.stub("vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90")
    from vllm import __version__, _custom_ops
    from vllm.model_executor.layers.fused_moe import GateLinear
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.models import registry

    print(f"vLLM {__version__}")
    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would not have the stubs.
    _custom_ops.topk_softmax = topk_softmax
    GateLinear.forward = lambda gate, x: ReplicatedLinear.forward(gate, x.to(gate.weight.dtype))


class Vllm:
    def __init__(self):
        replace_compiled_kernels()
        from vllm.distributed import parallel_state
        from vllm.model_executor.layers.attention import Attention

        Attention.forward = causal_attention
        self.parallel_state = parallel_state
        parallel_state.init_distributed_environment(running.RANKS, running.RANK, running.STORE, 0, "gloo")
        self.contexts = contextlib.ExitStack()

    def configure(self, checkpoint, flags):
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        self.contexts.close()
        self.parallel_state.destroy_model_parallel()
        usual = [
            "--model",
            checkpoint,
            "--skip-tokenizer-init",
            "-cc.custom_ops+=none",
            "-cc.cudagraph_mode=NONE",
        ]
        usual += [] if any(flag.startswith("-cc.mode") for flag in flags) else ["--enforce-eager"]
        usual += ["--distributed-executor-backend", "mp"]
        parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(usual + flags)
        self.config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
        self.config.quant_config = pickle.loads(pickle.dumps(self.config.quant_config))  # as for a worker
        self.contexts.enter_context(set_current_vllm_config(self.config))
        self.parallel_state.ensure_model_parallel_initialized(running.RANKS, 1)

    def construct(self, checkpoint, flags):
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.utils.torch_utils import set_default_torch_dtype

        self.configure(checkpoint, flags)
        with set_default_torch_dtype(self.config.model_config.dtype):
            return initialize_model(self.config)

    def load(self, checkpoint, flags):
        from vllm.model_executor.model_loader import get_model

        self.configure(checkpoint, flags)
        return get_model(vllm_config=self.config)

    def load_draft(self, target, checkpoint):
        from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

        (layer,) = load_eagle_model(target, self.config).model.layers.values()
        return lambda x: layer.shared_head.head.quant_method.apply(layer.shared_head.head, x)

    def reload(self, model):
        from vllm.model_executor.model_loader import get_model_loader, reload

        reload.initialize_layerwise_reload(model)
        get_model_loader(self.config.load_config).load_weights(model, self.config.model_config)
        reload.finalize_layerwise_reload(model, self.config.model_config)

    def in_a_step(self):
        from vllm.forward_context import set_forward_context

        return set_forward_context(None, self.config)

    def feed_forward(self, block, x):
        with self.in_a_step():
            return block(x)

    def head(self, model, x):
        return model.lm_head.quant_method.apply(model.lm_head, x)

    def make_experts(self, model, **options):
        from vllm.model_executor.layers import fused_moe

        factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE  # its name in 0.26
        factory(**options, quant_config=self.config.quant_config)

    def logits(self, model, tokens):
        for module in model.modules():
            module.use_fused_embedding = False  # a compiled kernel
        with self.in_a_step():
            return model.compute_logits(model(tokens, torch.arange(len(tokens))))


if __name__ == "__main__":
    running.run_jobs(Vllm())
