"""Sound but unusual checkpoints must give the right model, with a warning only where one is due."""

import json

import pytest
import torch

import nybble
from checkpoints import TOKENS, assert_agrees, load, make_checkpoint, position_errors
from checkpoints.quantizers import Quantized, mxfp4, nvfp4, off_grid, on_grid

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nybble")

ATTENTION = "model.layers.0.self_attn"


def assert_right(checkpoint, folder, device="reference", **options):
    actual = load(checkpoint.write(folder), device, **options).logits(TOKENS)
    assert_agrees(actual, checkpoint.expected_logits(), device)


def modelopt_settings(checkpoint):
    return checkpoint.other_files["hf_quant_config.json"]["quantization"]


def declare_in_config(checkpoint):
    checkpoint.config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": modelopt_settings(checkpoint).pop("exclude_modules"),
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float"}}},
    }


def declare_in_config_alone(checkpoint):
    declare_in_config(checkpoint)
    checkpoint.other_files.clear()


def declare_by_layer(checkpoint):
    modules = [f"model.layers.{layer}.{part}" for layer in (0, 1) for part in ("self_attn", "mlp.experts")]
    layers = {module: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for module in modules}
    modelopt_settings(checkpoint).update(
        quant_algo="MIXED_PRECISION", quantized_layers=layers, exclude_modules=None
    )


def use_newer_keys(checkpoint):
    config = checkpoint.config
    config["rope_parameters"] = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    config["dtype"] = config.pop("torch_dtype")
    config["num_local_experts"] = config.pop("num_experts")


def without_tensors(part):
    def change(checkpoint):
        checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if part not in name}

    return change


SAME_MODEL = {
    "both config forms": declare_in_config,
    "config.json alone": declare_in_config_alone,
    "mixed precision": declare_by_layer,
    "newer keys": use_newer_keys,
    "several end tokens": lambda checkpoint: checkpoint.config.update(eos_token_id=[2, 3]),
    "nulls": lambda checkpoint: checkpoint.config.update(
        mlp_only_layers=None, sliding_window=None, rope_parameters=None
    ),
    "whole numbers as floats": lambda checkpoint: checkpoint.config.update(hidden_size=128.0),
    "one expert has no input_scale": without_tensors("experts.3.up_proj.input_scale"),
    "weight-only": without_tensors("input_scale"),
    "no KV scales": without_tensors("k_scale"),
}


def stretched_checkpoint():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    return make_checkpoint("qwen3_moe", "modelopt", rope_scaling=yarn, rope_theta=500.0)


@pytest.fixture(scope="module")
def usual_logits(tmp_path_factory):
    return load(stretched_checkpoint().write(tmp_path_factory.mktemp("usual"))).logits(TOKENS)


@pytest.mark.parametrize("spelling", SAME_MODEL)
def test_other_spellings_give_the_same_model(tmp_path, usual_logits, spelling):
    checkpoint = stretched_checkpoint()
    SAME_MODEL[spelling](checkpoint)
    assert (load(checkpoint.write(tmp_path)).logits(TOKENS) == usual_logits).all()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_config_files_saved_on_windows(tmp_path, usual_logits, encoding):
    checkpoint = stretched_checkpoint()
    checkpoint.other_files["generation_config.json"] = {"eos_token_id": [2, 3]}
    for path in checkpoint.write(tmp_path, shards=2).glob("*.json"):
        content = json.loads(path.read_text()) | {"note": "naïve 😀"}
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding=encoding, newline="\r\n")
    assert (load(tmp_path).logits(TOKENS) == usual_logits).all()


def test_hub_cache_links(tmp_path, usual_logits):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for blob in stretched_checkpoint().write(tmp_path / "blobs", shards=2).iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert (load(snapshot).logits(TOKENS) == usual_logits).all()


def test_tensors_win_over_an_exclusion(tmp_path, device):
    checkpoint = make_checkpoint("qwen3", "modelopt")
    modelopt_settings(checkpoint)["exclude_modules"] = ["lm_head*"]
    checkpoint.store_modelopt("lm_head", nvfp4(checkpoint.weights["lm_head.weight"]))
    with pytest.warns(UserWarning, match="lm_head is not quantised.*nvfp4"):
        assert_right(checkpoint, tmp_path, device)


def test_excluding_the_router_leaves_gate_proj_alone(tmp_path):
    checkpoint = make_checkpoint("qwen3_moe", "modelopt", mlp_only_layers=[0])
    assert "mlp.gate" in modelopt_settings(checkpoint)["exclude_modules"]
    assert_right(checkpoint, tmp_path)  # a substring match would warn of a conflict


def test_query_key_and_value_in_three_formats(tmp_path, device):
    checkpoint = make_checkpoint("llama", attention_bias=True)
    for module, quantizer in [(f"{ATTENTION}.q_proj", nvfp4), (f"{ATTENTION}.v_proj", mxfp4)]:
        checkpoint.store_compressed(module, quantizer(checkpoint.weights[f"{module}.weight"]))
    with pytest.warns(UserWarning, match="q_proj is not quantised"):
        assert_right(checkpoint, tmp_path, device)


def test_every_e4m3_block_scale(tmp_path, device):
    checkpoint = make_checkpoint("qwen3", "modelopt")
    codes = checkpoint.tensors[f"{ATTENTION}.q_proj.weight"]
    # One byte for each 4 rows: the norm of each head then brings even the least scales up to full size.
    scales = (torch.arange(512) // 4 % 0x7F).to(torch.uint8)[:, None].repeat(1, 8).view(torch.float8_e4m3fn)
    checkpoint.store_modelopt(f"{ATTENTION}.q_proj", Quantized(codes, scales, torch.tensor(0.01)))
    assert_right(checkpoint, tmp_path, device)


def test_ue8m0_scales_far_apart_in_one_expert(tmp_path, device):
    checkpoint = make_checkpoint("qwen3_moe", "compressed-mxfp4")
    for expert in range(8):
        module = f"model.layers.0.mlp.experts.{expert}.up_proj"
        quantized = mxfp4(checkpoint.weights[f"{module}.weight"])
        quantized.scales[:, 0] = torch.arange(96) * 4 // 3  # bytes 0 to 126
        checkpoint.store_compressed(module, quantized)
    assert_right(checkpoint, tmp_path, device)


def test_tied_head_stored_twice(tmp_path):
    checkpoint = make_checkpoint("llama")
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    assert_right(checkpoint, tmp_path / "both")
    del checkpoint.tensors["model.embed_tokens.weight"]
    assert_right(checkpoint, tmp_path / "head alone")


def test_tied_config_with_a_head_of_its_own(tmp_path):
    checkpoint = make_checkpoint("qwen3")
    expected = checkpoint.expected_logits()
    checkpoint.config["tie_word_embeddings"] = True
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        assert_agrees(load(checkpoint.write(tmp_path)).logits(TOKENS), expected, "reference")


def test_quantizing_a_tied_head_leaves_the_embedding_plain(tmp_path, device):
    grid = on_grid(make_checkpoint("llama").weights["model.embed_tokens.weight"], "nvfp4")
    checkpoint = make_checkpoint(
        "llama", edit=lambda name, weight: off_grid(grid, "nvfp4") if "embed_tokens" in name else weight
    )
    unquantized = checkpoint.expected_logits()
    checkpoint.weights["lm_head.weight"] = grid
    checkpoint.write(tmp_path)
    checkpoint.config["tie_word_embeddings"] = False
    expected = checkpoint.expected_logits()
    assert position_errors(unquantized, expected).min() > 1e-3
    assert_agrees(load(tmp_path, device, quantize_head="nvfp4").logits(TOKENS), expected, device)


def test_tensors_outside_the_model_are_reported(tmp_path):
    checkpoint = make_checkpoint("qwen3")
    checkpoint.tensors["model.layers.2.mlp.up_proj.weight"] = torch.ones(2)
    checkpoint.tensors[f"{ATTENTION}.rotary_emb.inv_freq"] = torch.ones(64)
    with pytest.warns(UserWarning, match=r"model\.layers\.2\.mlp\.up_proj\.weight is not used"):
        assert_right(checkpoint, tmp_path)


def test_a_config_with_too_few_layers_is_refused(tmp_path):
    checkpoint = make_checkpoint("qwen3")
    checkpoint.config["num_hidden_layers"] = 1
    with pytest.raises(nybble.Error, match="num_hidden_layers 1, but the checkpoint has more"):
        load(checkpoint.write(tmp_path), "cpu")
