"""The plug-ins inside vLLM's and SGLang's own classes, on the CPU, against transformers in float32.

Each engine needs its own environment, whose Python is NYBBLE_VLLM_PYTHON or NYBBLE_SGLANG_PYTHON.
"""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch

from checkpoints import assert_agrees, build_oracle, position_errors, run_oracle
from engines import launching
from engines.plugin_checkpoints import MAKERS, inputs

ASKING = {"vLLM": "--quantization nybble", "SGLang": "--moe-runner-backend nybble"}
# Without a GPU, SGLang's default for NVFP4 experts is an error.
NOT_ASKING = {"vLLM": "", "SGLang": "--moe-runner-backend marlin"}
SPLITS = {
    "tensor": {"vLLM": "--tensor-parallel-size 2", "SGLang": "--tp-size 2"},
    "expert": {
        "vLLM": "--tensor-parallel-size 2 --enable-expert-parallel",
        "SGLang": "--tp-size 2 --ep-size 2",
    },
}

# A draft's plain experts may have a back end of their own.
DRAFTING = {
    "vLLM": '--speculative-config {"method":"mtp","num_speculative_tokens":1,"moe_backend":"triton"}',
    "SGLang": "",
}
FOR_A_HYBRID = {"vLLM": "--language-model-only", "SGLang": "--disable-radix-cache"}
WITH_MTP = ["mtp with a bf16 head", "mtp with an nvfp4 head"]
WITH_FP8_EXPERTS = {
    "modelopt with fp8 experts": "Fp8MoEMethod",
    "compressed with fp8 experts": "CompressedTensorsW8A8Fp8MoE",
}

# The calls of nybble's MoE and linear layers that one layer and the head make.
CALLS = {
    "modelopt": (1, 2),
    "modelopt head": (1, 3),
    "modelopt mixed": (1, 0),
    "modelopt dense with biases": (0, 4),
    "compressed nvfp4": (1, 2),
    "compressed nvfp4 calibrated": (1, 2),
    "compressed mxfp4": (1, 2),
    "compressed mxfp4 calibrated": (1, 2),
    "gpt-oss": (1, 0),
    "granite": (1, 2),
    "glm": (1, 4),
}
ON_TWO_RANKS = [
    (checkpoint, split)
    for checkpoint in ("modelopt head", "compressed nvfp4 calibrated", "compressed mxfp4", "gpt-oss", "glm")
    for split in SPLITS
]


class Refusal(NamedTuple):
    reason: str
    checkpoint: str = "modelopt"
    flags: str = ""
    action: str = "run"
    engine: str | None = None  # if only one has the feature


REFUSALS = [
    Refusal("the checkpoint is not quantised", "plain"),
    Refusal("the checkpoint is fp8", "fp8"),
    Refusal("with no layer for nybble", "all excluded"),
    Refusal("lists its layers only in hf_quant_config.json", "layers listed elsewhere", engine="vLLM"),
    Refusal("kv_b_proj: SGLang's latent attention", action="make kv_b_proj", engine="SGLang"),
    Refusal("SGLang insists on", "plain", "--quantization mxfp8", engine="SGLang"),
    Refusal("NVFP4 in blocks of 32", "blocks of 32"),
    Refusal("loaded no block scales for up", "no expert scales"),
    Refusal("loaded no global scale for projection 2 of 3", "no global scale"),
    Refusal("the activation has alpha 2.0", "sharper gpt-oss", engine="SGLang"),
    Refusal("does not support the gelu activation", action="make GELU experts"),
    Refusal(", not 0.5.0", action="pretend to be older"),
    Refusal("cannot be reloaded or updated", action="reload"),
    Refusal("does not support LoRA", flags="--enable-lora"),
    Refusal("does not support offloading", flags="--cpu-offload-gb 1"),
    Refusal("does not support --load-format dummy", flags="--load-format dummy"),
    Refusal("does not support --moe-backend marlin", flags="--moe-backend marlin", engine="vLLM"),
    Refusal(
        "does not support expert rebalancing", flags="--enable-eplb --tp-size 2 --ep-size 2", engine="SGLang"
    ),
    Refusal("does not support all-to-all kernels", flags="--moe-a2a-backend deepep", engine="SGLang"),
]


@pytest.fixture(scope="module", params=ASKING)
def engine(request):
    launching.python_of(request.param)
    return request.param


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a checkpoint and its folder."""

    @functools.cache
    def write(name):
        checkpoint = MAKERS[name]()
        folder = checkpoint.write(tmp_path_factory.mktemp("checkpoint"))
        torch.save(inputs(checkpoint), folder / "inputs.pt")
        return checkpoint, str(folder)

    return write


def job(name, folder, flags, action="run"):
    return {"name": name, "checkpoint": folder, "flags": flags.split(), "action": action}


@pytest.fixture(scope="module")
def on_one_rank(engine, written):
    asking, modelopt = ASKING[engine], written("modelopt")[1]
    jobs = [
        job("not asked", modelopt, NOT_ASKING[engine], "construct")
    ]  # First, while nothing has been imported.
    jobs += [job(name, written(name)[1], asking) for name in CALLS]
    jobs += [job("with fp8", written("granite with fp8 attention")[1], asking, "construct")]
    jobs += [job("hybrid", written("hybrid")[1], f"{asking} {FOR_A_HYBRID[engine]}", "run a hybrid")]
    jobs += [job(name, written(name)[1], f"{asking} {DRAFTING[engine]}", "draft") for name in WITH_MTP]
    if engine == "SGLang":
        jobs += [job(name, written(name)[1], asking, "construct") for name in WITH_FP8_EXPERTS]
    jobs += [
        job(case.reason, written(case.checkpoint)[1], f"{asking} {case.flags}", case.action)
        for case in REFUSALS
        if case.engine in (None, engine)
    ]
    jobs += [job("not asked again", modelopt, NOT_ASKING[engine], "construct")]
    return launching.run_jobs(engine, jobs)


@pytest.fixture(scope="module")
def on_two_ranks(engine, written):
    jobs = [
        job(f"{name} {split}", written(name)[1], f"{ASKING[engine]} {SPLITS[split][engine]}")
        for name, split in ON_TWO_RANKS
    ]
    return launching.run_jobs(engine, jobs, ranks=2)


def expected_calls(name, engine, split=None):
    # Unless the experts are split over ranks, SGLang makes GLM's shared expert one of the routed ones.
    return (1, 2) if (name, engine) == ("glm", "SGLang") and split != "expert" else CALLS[name]


def succeeded(result):
    assert "error" not in result, result["error"]
    return result


def assert_close(actual, expected, name):
    """The CPU's activations are int8, and a router's near-tie in bf16 may flip a few tokens."""
    assert np.quantile(position_errors(actual.float().numpy(), expected.numpy()), 0.9) < 0.025, name


@torch.no_grad()
def assert_matches_the_oracle(result, checkpoint, calls):
    oracle = build_oracle(checkpoint.config, checkpoint.weights)
    tokens, x = inputs(checkpoint)
    x, layer = x.float(), oracle.model.layers[0]
    attention = layer.self_attn
    fed = (layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe)(x[None])
    expected = {
        "k": attention.k_proj(x),
        "v": attention.v_proj(x),
        "o(q)": attention.o_proj(attention.q_proj(x)),
        "feed forward": (fed[0] if isinstance(fed, tuple) else fed)[0],
        "head": oracle.lm_head(x),
    }
    for name, values in expected.items():
        actual = result["outputs"][name].float()
        if name in ("k", "v", "head"):  # The first rank has the first rows, and the head may be padded.
            actual, values = actual[:, : values.shape[1]], values[:, : actual.shape[1]]
        assert_close(actual, values, name)
    assert (result["calls"].get("Moe", 0), result["calls"].get("Linear", 0)) == calls
    assert result["bytes left"] == 0
    if "logits" in result:
        assert_agrees(result["logits"].float().numpy(), run_oracle(oracle, tokens=tokens.tolist()), "cpu")


@pytest.mark.parametrize("name", CALLS)
def test_nybble_runs_the_fp4_layers(on_one_rank, engine, written, name):
    if name == "granite" and "vLLM 0.26." in on_one_rank["log"]:
        pytest.skip("vLLM 0.26 knows Granite's experts only as w1, w2 and w3, with or without nybble")
    assert_matches_the_oracle(succeeded(on_one_rank[name]), written(name)[0], expected_calls(name, engine))


@pytest.mark.parametrize(("name", "split"), ON_TWO_RANKS)
def test_two_ranks_share_a_layer(on_two_ranks, engine, written, name, split):
    assert_matches_the_oracle(
        on_two_ranks[f"{name} {split}"], written(name)[0], expected_calls(name, engine, split)
    )


def test_layers_in_other_formats_stay_the_engines(on_one_rank):
    methods = set(succeeded(on_one_rank["with fp8"])["methods"])
    assert methods >= {"NybbleExpertsMethod", "CompressedTensorsLinearMethod"}
    assert "NybbleLinearMethod" not in methods


@pytest.mark.parametrize("name", WITH_FP8_EXPERTS)
def test_sglangs_fp8_experts_get_a_runner(on_one_rank, engine, name):
    if engine != "SGLang":
        pytest.skip("in vLLM, the flag does not name a back end for experts")
    result = succeeded(on_one_rank[name])
    assert "NybbleExpertsMethod" in result["methods"]
    assert WITH_FP8_EXPERTS[name] in result["with a runner"]


@torch.no_grad()
def test_a_hybrids_joined_projections_and_gated_shared_expert(on_one_rank, written):
    checkpoint, result = written("hybrid")[0], succeeded(on_one_rank["hybrid"])
    layer = build_oracle(checkpoint.config, checkpoint.weights).model.layers[0]
    x, net = inputs(checkpoint)[1].float(), layer.linear_attn
    expected = {
        "qkvz": torch.cat([net.in_proj_qkv(x), net.in_proj_z(x)], -1),
        "ba": torch.cat([net.in_proj_b(x), net.in_proj_a(x)], -1),
        "feed forward": layer.mlp(x[None])[0],
    }
    for name, values in expected.items():
        assert_close(result[name], values, name)


@pytest.mark.parametrize("name", WITH_MTP)
def test_a_draft_takes_its_targets_head(on_one_rank, written, name):
    checkpoint = written(name)[0]
    expected = inputs(checkpoint)[1].float() @ checkpoint.weights["lm_head.weight"].T
    assert_close(succeeded(on_one_rank[name])["head"][:, : expected.shape[1]], expected, name)


def test_the_log_says_what_nybble_runs(on_one_rank):
    log = on_one_rank["log"]
    assert log.count("nybble runs MoE(nvfp4, experts=8, hidden=128, width=128, top_k=3)") == 1
    assert log.count("nybble runs Linear(nvfp4, inputs=512, outputs=128)") == 1


def test_vllm_compiles_a_model_and_saves_the_result(written):
    checkpoint, folder = written("modelopt")
    # These passes match vLLM's compiled kernels, which are stubs here.
    passes = ("fuse_norm_quant", "fuse_act_quant", "enable_qk_norm_rope_fusion")
    flags = f"{ASKING['vLLM']} -cc.mode=3 -cc.backend=inductor"
    flags += "".join(f" -cc.pass_config.{name}=false" for name in passes)
    results = launching.run_jobs("vLLM", [job(name, folder, flags) for name in ("cold", "warm")])
    assert "saved AOT compiled function" in results["log"]
    for name in ("cold", "warm"):
        assert_matches_the_oracle(succeeded(results[name]), checkpoint, CALLS["modelopt"])


def test_a_whole_vllm_generates(written):
    if not launching.version_of("vLLM").startswith("0.26."):
        pytest.skip("later versions prepare a step's inputs in compiled kernels")
    # Each has a process of its own, so the second finds the first's compiled graph on disk.
    names = {"cold": "modelopt head", "warm": "modelopt head", "gpt-oss": "gpt-oss", "glm": "glm"}
    linear_calls = {"modelopt head": 5, "gpt-oss": 0, "glm": 8}  # in a step, of two layers and the head
    jobs = [job(run, written(name)[1], "--enforce-eager" * (run == name)) for run, name in names.items()]
    results = launching.run_jobs("vLLM", jobs, script="generate")
    assert results["log"].count("Directly load AOT compilation") == 1
    for run, name in names.items():
        checkpoint, calls, errors = written(name)[0], results[run]["calls"], []
        oracle = build_oracle(checkpoint.config, checkpoint.weights)
        for prompt, tokens, logprobs in results[run]["replies"]:
            logits = torch.as_tensor(run_oracle(oracle, tokens=prompt + tokens[:-1]))[-len(tokens) :]
            expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
            errors += (expected - torch.tensor(logprobs)).abs().tolist()
        assert len(errors) == 36
        assert np.quantile(errors, 0.9) < 0.05, run
        steps = calls["Moe"] / 2
        assert steps >= 12, run
        assert calls.get("Linear", 0) == steps * linear_calls[name], run


def test_nothing_happens_unless_asked(on_one_rank, engine):
    before, after = (succeeded(on_one_rank[name]) for name in ("not asked", "not asked again"))
    assert before["modules"] == ["nybble_plugins", f"nybble_plugins.{engine.lower()}"]
    assert any("ModelOptNvFp4FusedMoE" in method for method in before["methods"])
    assert not any("Nybble" in method for method in before["methods"])
    assert after["methods"] == before["methods"]


@pytest.mark.parametrize("case", REFUSALS, ids=lambda case: case.reason)
def test_refusals(on_one_rank, engine, case):
    if case.engine not in (None, engine):
        pytest.skip(f"only {case.engine} has this")
    error = on_one_rank[case.reason].get("error", "it ran")
    assert case.reason in error.splitlines()[-1], error
