"""A whole vLLM 0.26 on the CPU: `LLM`, and in a spawned process the scheduler and vLLM's worker for CPUs.

It runs under the engine's own Python, as running.py describes. The spawned process imports this file too, and
so has the same stand-ins.
"""

import importlib
import json
import os
from collections import Counter
from unittest import mock

import common
import run_in_vllm
import running
import torch

PAGE = 16


def paged_attention(implementation, attention, q, k, v, unused_cache, step, output, **named):
    """It keeps its own rows, by the scheduler's pages. q, k and v are [tokens, heads, size]."""
    output.zero_()
    if step is None:  # vLLM is measuring its memory.
        return output
    cache, starts = vars(attention).setdefault("rows", {}), step.query_start_loc.tolist()
    for sequence, length in enumerate(step.seq_lens.tolist()):
        (start, end), pages = starts[sequence : sequence + 2], step.block_table[sequence].tolist()
        places = [(pages[position // PAGE], position % PAGE) for position in range(length)]
        cache.update(zip(places[start - end :], torch.cat([q, k, v], 1)[start:end], strict=True))
        rows = torch.stack([cache[place] for place in places]).split([q.shape[1], k.shape[1], v.shape[1]], 1)
        output[start:end] = run_in_vllm.causal_attention(attention, *rows)[start - end :].view_as(
            q[start:end]
        )
    return output


def prepare():
    os.environ |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    run_in_vllm.replace_compiled_kernels()
    common.stub("vllm.cumem_allocator")
    importlib.import_module("openai_harmony").Message = dict  # pydantic needs a type
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    type(current_platform).get_current_memory_usage = lambda *platform: 0
    TritonAttentionImpl.forward = paged_attention
    TritonAttentionImpl.do_kv_cache_update = lambda *arguments: None


class Counting:
    """vLLM adds these methods to its worker."""

    def start_counting(self):
        from nybble.torch import _launch

        self.launches = _launch.launch = mock.Mock(wraps=_launch.launch)

    def counts(self):
        return dict(Counter(type(call.args[0]).__name__ for call in self.launches.call_args_list))


def generate(job):
    from vllm import LLM, SamplingParams

    # These passes match vLLM's compiled kernels, which are stubs here.
    passes = dict.fromkeys(["fuse_norm_quant", "fuse_act_quant", "enable_qk_norm_rope_fusion"], False)
    compiling = {
        "custom_ops": ["none"],
        "cudagraph_mode": "NONE",
        "backend": "inductor",
        "pass_config": passes,
    }
    engine = LLM(
        job["checkpoint"],
        quantization="nybble",
        worker_cls="vllm.v1.worker.cpu_worker.CPUWorker",
        worker_extension_cls="generate_in_vllm.Counting",
        attention_backend="TRITON_ATTN",
        skip_tokenizer_init=True,
        enforce_eager="--enforce-eager" in job["flags"],
        compilation_config=compiling,
        kernel_config={"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}},
        block_size=PAGE,
        kv_cache_memory_bytes=8 << 20,
        max_num_batched_tokens=32,  # so that prompts are cut, and share steps with other requests' draws
        max_num_seqs=4,
    )
    engine.collective_rpc("start_counting")
    tokens = torch.load(f"{job['checkpoint']}/inputs.pt")[0].tolist()
    prompts = [{"prompt_token_ids": prompt} for prompt in (tokens[:5], tokens, tokens[20:])]
    settings = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0, detokenize=False)
    replies = []
    for request in engine.generate(prompts, settings, use_tqdm=False):
        (reply,) = request.outputs
        logprobs = [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
        replies.append((list(request.prompt_token_ids), list(reply.token_ids), logprobs))
    result = {"replies": replies, "calls": engine.collective_rpc("counts")[0]}
    engine.llm_engine.engine_core.shutdown()
    return result


if __name__ in ("__main__", "__mp_main__"):
    prepare()
if __name__ == "__main__":
    for job in json.loads((running.FOLDER / "jobs.json").read_text()):
        torch.save(generate(job), running.FOLDER / f"{job['name']}.pt")
