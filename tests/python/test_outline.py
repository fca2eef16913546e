"""Plans for architectures that the engine lacks, held against transformers' tensors."""

import json
import re
from collections import Counter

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
BYTES = {"bf16": 2, "fp8": 1, "nvfp4": 9 / 16, "mxfp4": 17 / 32}

# Sizes at which no type's own defaults equal what the other sizes would imply.
SIZES = {"hidden_size": 3072, "num_attention_heads": 64, "num_hidden_layers": 6}
# For each type: what its default config needs, and then settings that change its layers.
TYPES = {
    "deepseek_v2": (
        {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
        {"q_lora_rank": None, "first_k_dense_replace": 1},
    ),
    "deepseek_v3": ({}, {"n_shared_experts": 2, "v_head_dim": 96, "qk_nope_head_dim": 160}),
    "glm4_moe": ({}, {"head_dim": 128, "first_k_dense_replace": 3}),
    "kimi_k2": ({}, {"first_k_dense_replace": 1}),
    "kimi_linear": ({}, {"q_lora_rank": 1536, "num_shared_experts": 2, "linear_num_heads": 24}),
    "llama4_text": ({}, {"interleave_moe_layer_step": 2}),
    "minimax_m2": ({}, {"head_dim": 64}),
    "mistral": ({}, {"head_dim": 128, "tie_word_embeddings": True}),
    "mistral4": ({}, {"first_k_dense_replace": 2}),
    "mixtral": ({}, {"head_dim": 128}),
    "olmoe": ({}, {"num_key_value_heads": 4}),
    "qwen2": ({}, {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "qwen2_moe": ({}, {"decoder_sparse_step": 2, "mlp_only_layers": [3], "intermediate_size": 4096}),
}
DRAFTERS = {"LlamaForCausalLMEagle3", "DFlashDraftModel"}

# The role of each of transformers' weights. The first pattern that ends its name counts.
ROLES = {
    r"embed_tokens|conv1d|A_log": None,  # No products.
    r"\.b_proj|shared_expert_gate": None,  # A few dozen rows.
    r"\.experts\.gate_up_proj": None,  # MoE layers are counted by their down projections.
    r"\.experts\.down_proj": "experts",
    r"shared_experts?\.(gate|up)_proj": "shared_gate_up",
    r"shared_experts?\.down_proj": "shared_down",
    r"\.(gate|up)_proj": "gate_up",
    r"\.down_proj": "down",
    r"\.(gate|router)": "router",
    r"lm_head": "head",
}


@pytest.fixture
def folder_with(tmp_path):
    def write(config):
        write_json(tmp_path / "config.json", config)
        return tmp_path

    return write


def problems(plan, role):
    return {row["problem"] for row in plan["operations"] + plan["unplanned"] if row["role"] == role}


def make_config(model_type, **settings):
    # Kimi-K2 is DeepSeek-V3 under another name.
    return transformers.AutoConfig.for_model(model_type.replace("kimi_k2", "deepseek_v3"), **settings)


def model_class(config):
    """Mistral 4 is missing from AutoModelForCausalLM."""
    return getattr(transformers, re.sub("(Text)?Config", "ForCausalLM", type(config).__name__))


def weight_shapes(config):
    with torch.device("meta"):
        model = model_class(config)(config)
    weights = model.named_parameters(remove_duplicate=False)
    shapes = {name.removesuffix(".weight"): tuple(weight.shape) for name, weight in weights}
    if config.tie_word_embeddings:
        del shapes["model.embed_tokens"]
    return shapes


def role_of(name):
    for pattern, role in ROLES.items():
        if re.search(f"({pattern})$", name):
            return role
    return name.rpartition(".")[2]


def planned_products(plan):
    """How many matrices of each role, format and shape. An MoE layer has its down projection's shape."""
    products = Counter()
    for row in plan["operations"]:
        if row["tokens"][0] == 1:
            weight_format, problem = row["problem"].split(" ", 1)
            sizes = [int(size) for size in re.findall(r"\b\d+", problem)]
            shape = (sizes[3], sizes[0], sizes[1]) if row["op"] == "moe" else (sizes[1], sizes[0])
            products[row["role"], weight_format, shape] += row["calls"] * (1 + ("gate_up" in row["role"]))
    return products


def assert_outlines(plan, config, shapes, formats=None):
    """The plan has each of the model's products and no other, and nearly all of its bytes but no more.

    `formats` maps patterns of the weights' names to their formats. The other weights are bf16.
    """
    products, size = Counter(), 0
    for name, shape in shapes.items():
        matching = (value for pattern, value in (formats or {}).items() if re.search(pattern, name))
        weight_format = next(matching, "bf16") if len(shape) > 1 else "bf16"
        size += torch.Size(shape).numel() * BYTES[weight_format]
        if len(shape) == 1 or not (role := role_of(name)):
            continue
        if role == "experts" and config.model_type == "llama4_text":  # It stores them transposed.
            products[role, weight_format, (shape[0], shape[2], shape[1])] += 1
        else:
            products[role, weight_format, shape] += 1
    assert not plan["unplanned"]
    assert planned_products(plan) == products
    assert 0.995 * size < plan["weight_bytes"] <= size
    for row in plan["operations"]:
        assert row["op"] != "moe" or f"top {config.num_experts_per_tok} of" in row["problem"]


def test_the_outlined_types_are_the_tested_ones(folder_with):
    with pytest.raises(nybble.Error) as refused:
        nybble.plan(folder_with({"model_type": "other"}), "h100")
    assert set(str(refused.value).partition("language models of ")[2].split(", ")) == set(TYPES) | DRAFTERS


@pytest.mark.parametrize("changed", [False, True], ids=["default", "changed"])
@pytest.mark.parametrize("model_type", TYPES)
def test_shapes_follow_transformers(model_type, changed, folder_with):
    needed, changes = TYPES[model_type]
    config = make_config(model_type, **SIZES | needed | (changes if changed else {}))
    architecture = model_class(config).__name__
    folder = folder_with(config.to_dict() | {"model_type": model_type, "architectures": [architecture]})
    assert_outlines(nybble.plan(folder, "t4"), config, weight_shapes(config))


@pytest.mark.parametrize("model_type", TYPES)
def test_a_key_that_is_left_out_has_transformers_default_or_is_asked_for(model_type, folder_with):
    settings = make_config(model_type, **SIZES | TYPES[model_type][0]).to_dict() | {"model_type": model_type}
    whole = nybble.plan(folder_with(settings), "cpu")
    for key in settings:
        try:
            plan = nybble.plan(folder_with({name: settings[name] for name in settings.keys() - {key}}), "cpu")
        except nybble.Error as error:
            assert re.search("is missing|has no entry", str(error)), key
        else:
            assert plan == whole, key


EXPERTS, MLP = r"\.experts\.", r"(mlp|shared_experts?)\.\w+_proj"
PUBLISHED = {
    "Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": {f"{EXPERTS}|{MLP}": "fp8"},
    "RedHatAI--Mistral-Small-4-119B-2603-NVFP4": {f"{EXPERTS}|{MLP}": "nvfp4"},
    "nvidia--MiniMax-M2.5-NVFP4": {EXPERTS: "nvfp4"},
}


def published_settings(shared_dir, name):
    return json.loads((shared_dir / "configs" / name / "config.json").read_text())


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes_and_formats(name, shared_dir):
    folder = shared_dir / "configs" / name
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    assert_outlines(nybble.plan(folder, "t4"), config, weight_shapes(config), PUBLISHED[name])


def test_kimi_k3_is_kimi_linear_with_latent_experts_and_more_gates(shared_dir, folder_with):
    """transformers lacks it, so the differences are spelled out here, and checked by the published size."""
    settings = published_settings(shared_dir, "moonshotai--Kimi-K3")
    # SiLU in place of its own activation, which neither transformers nor the kernels have.
    settings["text_config"]["hidden_act"] = "silu"
    config = make_config(**settings["text_config"])
    hidden, latent, gate = 7168, 3584, 96 * 128
    shapes = {
        name: shape for name, shape in weight_shapes(config).items() if not re.search(r"\.g_[ab]_proj", name)
    }
    for layer in range(config.num_hidden_layers):
        shapes[f"{layer}.g_proj"] = (gate, hidden)
        experts = f"model.layers.{layer}.mlp.experts"
        if f"{experts}.down_proj" in shapes:
            shapes[f"{experts}.gate_up_proj"] = (896, 2 * 3072, latent)
            shapes[f"{experts}.down_proj"] = (896, latent, 3072)
            shapes |= {f"{layer}.latent_down": (latent, hidden), f"{layer}.latent_up": (hidden, latent)}
    assert_outlines(nybble.plan(folder_with(settings), "t4"), config, shapes, {EXPERTS: "mxfp4"})
    published_bytes = 1560.9e9  # All of its safetensors files, with the vision tower.
    plan = nybble.plan(shared_dir / "configs" / "moonshotai--Kimi-K3", "t4")
    assert 0.995 * published_bytes < plan["weight_bytes"] < published_bytes


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("SpecForge--gpt-oss-20B-eagle3", 3),
        ("SpecForge--qwen3-30B-A3B-eagle3.1", 3),
        ("SpecForge--qwen3.5-35b-a3b-dflash", 5),
    ],
)
def test_drafters_are_their_base_types_layers_on_a_targets_states(name, states, shared_dir):
    """transformers lacks them, so the differences from Llama and Qwen3 are spelled out here."""
    config = make_config(**published_settings(shared_dir, name))
    hidden = config.hidden_size
    shapes = weight_shapes(config) | {"fc": (hidden, states * hidden)}
    del shapes["model.embed_tokens"], shapes["lm_head"]
    if "eagle3" in name:
        shapes["lm_head"] = (config.draft_vocab_size, hidden)
        shapes |= {
            key: (shape[0], 2 * hidden) for key, shape in shapes.items() if re.search(r"\.[qkv]_proj", key)
        }
    assert_outlines(nybble.plan(shared_dir / "configs" / name, "t4"), config, shapes)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_scheme_may_spell_a_wrapped_models_layers_in_any_way(prefix, wrapped, folder_with):
    text = make_config("mistral", **SIZES).to_dict()
    config = {"model_type": "mistral3", "text_config": text} if wrapped else text
    layers = {f"{prefix}layers.{layer}.mlp": {"quant_algo": "NVFP4"} for layer in range(6)}
    for scheme in (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
        {"quant_algo": "NVFP4", "ignore": [f"{prefix}layers.*.self_attn*"]},
    ):
        plan = nybble.plan(folder_with(config | {"quantization_config": scheme}), "t4")
        assert problems(plan, "down") == {"nvfp4 14336 -> 3072"}
        assert problems(plan, "o_proj") == {"bf16 3072 -> 3072"}


@pytest.mark.parametrize(
    "model_type", ["nemotron_h", "nemotron", "gemma2", "phi", "starcoder2", "deepseek_v32"]
)
def test_other_types_are_refused_by_name(model_type, folder_with):
    with pytest.raises(nybble.Error, match=f'no outline of it as model_type "{model_type}"'):
        nybble.plan(folder_with(MIXTRAL | {"model_type": model_type, "architectures": None}), "h100")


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
    ("model_type", "options", "expected"),
    [
        ("mixtral", {"quantize": "nvfp4"}, "fp8"),
        ("mixtral", {"quantize": "nvfp4", "quantize_attention": "bf16"}, "bf16"),
        ("mixtral", {"quantize_attention": "mxfp4"}, "mxfp4"),
        ("mistral", {"quantize": "nvfp4"}, "nvfp4"),
    ],
)
def test_attention_is_quantised_as_the_engine_would(model_type, options, expected, folder_with):
    plan = nybble.plan(
        folder_with(MIXTRAL | {"model_type": model_type, "architectures": None}), "h100", **options
    )
    assert problems(plan, "o_proj") == {f"{expected} 1024 -> 1024"}


@pytest.mark.parametrize(
    ("change", "options", "complaint"),
    [
        ({}, {"activations": "fp8"}, "or mxfp4 experts"),
        ({}, {"activations": "fp8", "quantize": "mxfp4"}, "need the tensor cores of Ada"),
        ({"model_type": "mistral", "architectures": None}, {"activations": "fp8"}, "no layer can"),
        ({"num_local_experts": None, "moe_num_experts": 8}, {}, "num_local_experts must be"),
        ({"architectures": ["MixtralForSequenceClassification"]}, {}, "Classification.* no outline"),
        (
            {"model_type": "mistral3", "architectures": None, "text_config": MIXTRAL},
            {},
            'text_config of .*"mixtral"',
        ),
        (FP8, {"quantize_attention": "bf16"}, "q_proj is already fp8"),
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
