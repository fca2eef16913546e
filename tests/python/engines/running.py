"""What the two runners share. They run under the engine's own Python, as `RUNNER FOLDER RANK RANKS`.

FOLDER/jobs.json lists checkpoints and command-line flags. The first rank leaves each job's result in
FOLDER/NAME.pt: what the first layer computed and which of nybble's layers it ran, or the engine's error.
"""

import json
import sys
import traceback
from collections import Counter
from importlib import metadata
from pathlib import Path
from unittest import mock

import torch

FOLDER, RANK, RANKS = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
STORE = f"file://{FOLDER}/store"


def _project(projection, x):
    """Most of an engine's linear layers also return a bias."""
    output = projection(x)
    return output[0] if isinstance(output, tuple) else output


def _first_layer(model, x, feed_forward):
    """k, v and the head's logits are this rank's. The rest have been summed over the ranks."""
    layer = model.model.layers[0]
    attention = layer.self_attn if hasattr(layer, "self_attn") else layer.attn
    q, k, v = _project(attention.qkv_proj, x).split(attention.qkv_proj.output_partition_sizes, -1)
    block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    output = _project(attention.o_proj, q)
    if not attention.o_proj.reduce_results:
        torch.distributed.all_reduce(output)
    return {"k": k, "v": v, "o(q)": output, "feed forward": feed_forward(block, x.clone())}


def _run(engine, job):
    model = engine.load(job["checkpoint"], job["flags"])
    if job["action"] == "reload":
        engine.reload(model)
    from nybble.torch import _launch  # Every call of the core goes through it.

    tokens, x = torch.load(f"{job['checkpoint']}/inputs.pt")
    with torch.no_grad(), mock.patch.object(_launch, "launch", wraps=_launch.launch) as launch:
        outputs = _first_layer(model, x, engine.feed_forward) | {"head": engine.head(model, x)}
    calls = Counter(type(call.args[0]).__name__ for call in launch.call_args_list)
    result = {"outputs": outputs, "calls": dict(calls)}
    packed = {held.data_ptr() for held in model.buffers()}
    left = [held for held in model.parameters() if held.element_size() == 1 and held.data_ptr() not in packed]
    result["bytes left"] = sum(held.numel() for held in left)
    if hasattr(engine, "logits"):
        with torch.no_grad():
            result["logits"] = engine.logits(model, tokens)
    return result


@torch.no_grad()
def _draft(engine, job):
    """The logits of the draft's head, once the engine has given it the target's."""
    head = engine.load_draft(engine.load(job["checkpoint"], job["flags"]), job["checkpoint"])
    return {"head": head(torch.load(f"{job['checkpoint']}/inputs.pt")[1])}


@torch.no_grad()
def _run_hybrid(engine, job):
    model = engine.load(job["checkpoint"], job["flags"])
    layer = next(module for module in model.modules() if hasattr(module, "linear_attn"))
    _, x = torch.load(f"{job['checkpoint']}/inputs.pt")
    outputs = {name: _project(getattr(layer.linear_attn, f"in_proj_{name}"), x) for name in ("qkvz", "ba")}
    return outputs | {"feed forward": engine.feed_forward(layer.mlp, x.clone())}


def _construct(engine, job):
    model = engine.construct(job["checkpoint"], job["flags"])
    if job["action"] == "make GELU experts":
        sizes = {"num_experts": 8, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}
        engine.make_experts(model, **sizes, activation="gelu", prefix="model.layers.9.mlp.experts")
    if job["action"] == "make kv_b_proj":
        engine.make_linear(model, 128, 128, prefix="model.layers.9.self_attn.kv_b_proj")
    methods = [module.quant_method for module in model.modules() if hasattr(module, "quant_method")]
    schemes = methods + [module.scheme for module in model.modules() if hasattr(module, "scheme")]
    return {
        "methods": sorted({type(method).__name__ for method in methods}),
        "with a runner": [type(method).__name__ for method in schemes if getattr(method, "runner", None)],
        "modules": [name for name in sys.modules if name.startswith("nybble")],
    }


_ACTIONS = {"run": _run, "reload": _run, "draft": _draft, "run a hybrid": _run_hybrid}


def run_jobs(engine):
    for job in json.loads((FOLDER / "jobs.json").read_text()):
        try:
            if job["action"] == "pretend to be older":
                with mock.patch.object(metadata, "version", return_value="0.5.0"):
                    result = _construct(engine, job)
            else:
                result = _ACTIONS.get(job["action"], _construct)(engine, job)
        except Exception:
            if RANKS > 1:  # The others would wait for this one.
                raise
            result = {"error": traceback.format_exc()}
        if RANK == 0:
            torch.save(result, FOLDER / f"{job['name']}.pt")
    engine.parallel_state.destroy_model_parallel()
    engine.parallel_state.destroy_distributed_environment()
