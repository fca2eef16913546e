"""Plans for architectures that the engine lacks."""

import json
import re

import pytest
import torch
import transformers

import nybble
from command_line import refusal, succeed
from text_files import write_json

MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 1000,
}
FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.fixture
def folder_with(tmp_path):
    def write(config):
        write_json(tmp_path / "config.json", config)
        return tmp_path

    return write


def problems(plan, role):
    return {row["problem"] for row in plan["operations"] + plan["unplanned"] if row["role"] == role}


def assert_outlines(config, folder_with):
    """Every product has the shape of one of transformers' weights, and nearly all the weights are counted."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    shapes = {tuple(weight.shape) for weight in model.parameters()} | {
        (config.vocab_size, config.hidden_size)
    }
    elements = sum(weight.numel() for weight in model.parameters())
    elements += 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    settings = config.to_dict() | {"architectures": None, "expert_dtype": None, "quantization_config": None}
    plan = nybble.plan(folder_with(settings), "h100")
    assert not plan["unplanned"]
    assert 0.985 * elements < plan["weight_bytes"] / 2 <= elements
    for row in plan["operations"]:
        sizes = [int(size) for size in re.findall(r" (\d+)", row["problem"])]
        if row["op"] == "moe":
            hidden, width, _, experts = sizes
            assert shapes & {(experts, hidden, width), (experts, width, hidden)}
        else:
            assert (sizes[1], sizes[0]) in shapes, row["role"]


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "deepseek_v3", "glm4_moe", "olmoe", "mistral"]
)
def test_shapes_follow_transformers(model_type, folder_with):
    assert_outlines(transformers.AutoConfig.for_model(model_type), folder_with)


@pytest.mark.parametrize("model_type", ["starcoder2", "gemma2", "nemotron", "phi"])
def test_weights_are_not_overstated_where_the_config_is_silent(model_type, folder_with):
    config = transformers.AutoConfig.for_model(model_type, num_key_value_heads=2)
    with torch.device("meta"):
        elements = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    plan = nybble.plan(folder_with(config.to_dict() | {"tie_word_embeddings": None}), "h100")
    assert 0.75 * elements < plan["weight_bytes"] / 2 <= elements


@pytest.mark.parametrize(
    "name",
    [
        "Llama-4-Scout-17B-16E-Instruct-FP8-dynamic",
        "RedHatAI--Mistral-Small-4-119B-2603-NVFP4",
        "RedHatAI--Qwen3.5-122B-A10B-NVFP4",
        "deepseek-ai--DeepSeek-V4-Flash",
        "nvidia--MiniMax-M2.5-NVFP4",
    ],
)
def test_published_shapes_follow_transformers(name, shared_dir, folder_with):
    config = transformers.AutoConfig.from_pretrained(shared_dir / "configs" / name, trust_remote_code=False)
    assert_outlines(config.get_text_config(), folder_with)


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        (
            "Llama-4-Scout-17B-16E-Instruct-FP8-dynamic",
            "q_proj bf16, experts fp8, shared_down fp8, head bf16",
        ),
        (
            "RedHatAI--Mistral-Small-4-119B-2603-NVFP4",
            "o_proj bf16, experts nvfp4, shared_down nvfp4, head bf16",
        ),
        ("RedHatAI--Qwen3.5-122B-A10B-NVFP4", "q_proj nvfp4, in_proj_z bf16, experts nvfp4, head bf16"),
        ("deepseek-ai--DeepSeek-V4-Flash", "wq_b fp8, experts mxfp4, shared_down fp8, head bf16"),
        ("moonshotai--Kimi-K3", "down bf16, experts mxfp4, shared_down bf16, head bf16"),
        ("nvidia--DeepSeek-V4-Flash-NVFP4", "wq_b fp8, experts nvfp4, shared_down fp8, head bf16"),
        ("nvidia--MiniMax-M2.5-NVFP4", "q_proj bf16, experts nvfp4, head bf16"),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", "q_proj fp8, in_proj_z fp8, shared_down nvfp4, head nvfp4"),
    ],
)
def test_published_formats(name, formats, shared_dir):
    plan = nybble.plan(shared_dir / "configs" / name, "h100")
    for role, weight_format in map(str.split, formats.split(", ")):
        assert {problem.split()[0] for problem in problems(plan, role)} == {weight_format}, role


def test_the_command_says_that_run_is_unsupported(folder_with):
    folder = folder_with(MIXTRAL | {"hidden_act": "gelu"})
    result = succeed("plan", folder, "--device", "h100")
    assert "nybble run does not support MixtralForCausalLM" in result.stderr
    assert (
        "Not planned: experts (bf16 1024 x 512, top 2 of 8)\n  no kernel has the activation 'gelu'"
        in result.stdout
    )
    assert "cuda_linear" in result.stdout
    plan = json.loads(succeed("plan", folder, "--device", "h100", "--json").stdout)
    assert (plan["runs"], plan["fits"], plan["kv_bytes_per_token"]) == (False, None, None)
    assert "MixtralForCausalLM" in refusal("run", folder, "--load-format", "dummy", "-p", "a")


def test_weights_that_cannot_fit_are_a_verdict(folder_with):
    plan = nybble.plan(folder_with(MIXTRAL | {"intermediate_size": 2**17, "num_hidden_layers": 40}), "h100")
    assert plan["fits"] is False
    assert "need at least" in plan["memory_note"]


def test_options_are_honoured(folder_with):
    options = {"quantize": "mxfp4", "quantize_head": "nvfp4", "activations": "fp8"}
    plan = nybble.plan(folder_with(MIXTRAL), "h100", kernels={"linear": "cuda_linear_tiled_64"}, **options)
    assert problems(plan, "experts") == {"mxfp4 1024 x 512, top 2 of 8, FP8 allowed"}
    assert problems(plan, "router") == {"bf16 1024 -> 8"}
    assert problems(plan, "head") == {"nvfp4 1024 -> 1000"}
    assert {row["kernel"] for row in plan["operations"] if row["op"] == "linear"} == {"cuda_linear_tiled_64"}


@pytest.mark.parametrize(
    ("change", "options", "complaint"),
    [
        ({}, {"activations": "fp8"}, "or mxfp4 experts"),
        ({}, {"activations": "fp8", "quantize": "mxfp4"}, "need Hopper"),
        ({"num_local_experts": None, "num_experts_per_tok": None}, {"activations": "fp8"}, "no layer can"),
        ({"num_local_experts": None, "moe_num_experts": 8}, {}, "moe_num_experts is set, but"),
        ({"hybrid_override_pattern": "M*E-"}, {}, "hybrid_override_pattern"),
        ({"mlp_hidden_act": "relu2"}, {"kernels": {"moe": "cuda_moe_direct"}}, "activation 'relu2'"),
        ({}, {"kernels": {"moe": "cuda_moe_pipelined"}}, "wgmma"),
        ({"hidden_act": "gelu"}, {"kernels": {"moe": "cuda_moe_direct"}}, "activation 'gelu'"),
        ({}, {"kernels": {"attention": "cuda_attention_decode"}}, "no such operation"),
        ({}, {"fuse": False}, "unfused"),
        ({}, {"max_model_len": 100}, "max_model_len"),
        (FP8, {"quantize": "nvfp4"}, "already quantised"),
        ({"hidden_size": None}, {}, "cannot run MixtralForCausalLM.*hidden_size"),
        ({"num_experts_per_tok": 9}, {}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "gptq"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder_with, change, options, complaint):
    with pytest.raises(nybble.Error, match=complaint):
        nybble.plan(folder_with(MIXTRAL | change), "a100", **options)
