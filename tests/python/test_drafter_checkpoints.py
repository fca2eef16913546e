"""Which heads are read and which refused, and what their weights become."""

import numpy as np
import pytest
import torch

import nybble
from checkpoints import TOKENS, VOCABULARY, deepseek_v4, load, make_checkpoint
from drafters.eagle3 import DRAFT_VOCABULARY, TARGET_LAYERS, Eagle3
from drafters.qwen_mtp import make_qwen_mtp
from nybble._plan import Planner

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nybble")

MTP = {"method": "mtp", "num_speculative_tokens": 2}
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def eagle3_config(head):
    return {"method": "eagle3", "model": str(head), "num_speculative_tokens": 2, "adaptive": False}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    checkpoint = make_checkpoint("qwen3", num_hidden_layers=TARGET_LAYERS)
    return checkpoint, checkpoint.write(tmp_path_factory.mktemp("target"))


def first_draft_logits(folder, head):
    llm = load(folder, "cpu", speculative_config=eagle3_config(head))
    llm._generator.engine.record_drafts(True)
    llm.generate(TOKENS[:4], max_tokens=4, ignore_eos=True)
    return llm._generator.engine.take_drafts()[0]["logits"]


def _set(**changes):
    return lambda head: head.config.update(changes)


def _store(name, tensor):
    return lambda head: head.tensors.update({name: tensor})


def _drop(name):
    return lambda head: head.tensors.pop(name)


BAD_HEADS = {
    r"vocab_size is 300, but the model's is 200: this head is for another model": _set(vocab_size=300),
    r"hidden_size is 64, but the model's is 128": _set(hidden_size=64),
    r"layer_ids\[2\] is 21, but the model has 6 layers": _set(eagle_config={LAYER_IDS: [1, 3, 21]}),
    r"fc.weight has shape \[128, 384\], but config.json implies \[128, 256\]": _set(
        eagle_config={LAYER_IDS: [1, 3]}
    ),
    r"num_aux_hidden_states is 4, but 3": _set(num_aux_hidden_states=4),
    r"num_hidden_layers is 2, .* one layer": _set(num_hidden_layers=2),
    r"model_type is \"gpt_oss\"": _set(model_type="gpt_oss"),
    r"speculators_model_type is \"peagle\"": _set(speculators_model_type="peagle"),
    r"dflash_config belongs to a DFlash drafter": _set(dflash_config={}),
    r"fc_norm.0.weight is missing": _set(fc_norm=True),
    r"hidden_norm.weight is missing": _drop("midlayer.hidden_norm.weight"),
    r"lm_head.weight is missing": _drop("lm_head.weight"),
    r"d2t is missing": _drop("d2t"),
    r"d2t takes entry 1 to token 200": _store("d2t", torch.full([DRAFT_VOCABULARY], VOCABULARY - 1)),
    r"d2t takes two entries to token 1": _store("d2t", torch.tensor([1] + [0] * (DRAFT_VOCABULARY - 1))),
    r"midlayer.self_attn.q_norm.weight has no place": _store(
        "midlayer.self_attn.q_norm.weight", torch.ones(64)
    ),
}


@pytest.mark.parametrize("message", BAD_HEADS)
def test_a_mismatched_eagle3_head_is_refused_by_name(target, tmp_path, message):
    head = Eagle3(target[0]).checkpoint("specforge")
    BAD_HEADS[message](head)
    with pytest.raises(nybble.Error, match=message):
        load(target[1], speculative_config=eagle3_config(head.write(tmp_path)))


def test_a_model_is_not_a_head(target):
    with pytest.raises(nybble.Error, match='"Qwen3ForCausalLM", which is not an EAGLE-3 head'):
        load(target[1], speculative_config=eagle3_config(target[1]))


def test_other_spellings_and_defaults_give_the_same_head(target, tmp_path):
    checkpoint, folder = target
    head = Eagle3(checkpoint, boundaries=(2, 3, 3), switches=["fc_norm", "norm_before_residual"])
    expected = first_draft_logits(folder, head.checkpoint("specforge").write(tmp_path / "usual"))

    older = head.checkpoint("specforge")
    del older.config["eagle_config"], older.config["fc_norm"]
    older.config["architectures"] = ["LlamaForCausalLM"]
    for index, name in enumerate(["low", "mid", "high"]):
        older.tensors[f"aux_norm_{name}.weight"] = older.tensors.pop(f"fc_norm.{index}.weight")
    older.tensors["model.norm.weight"] = older.tensors.pop("norm.weight")
    older.tensors["embed_tokens.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    np.testing.assert_array_equal(
        first_draft_logits(folder, older.write(tmp_path / "older", shards=2)), expected
    )

    silent = head.checkpoint("speculators")
    del silent.config["norm_before_residual"]
    with pytest.warns(UserWarning, match="norm_before_residual is missing, and tools disagree"):
        np.testing.assert_array_equal(first_draft_logits(folder, silent.write(tmp_path / "silent")), expected)


def test_a_family_without_an_mtp_head_is_refused(target):
    with pytest.raises(nybble.Error, match="Qwen3ForCausalLM has no MTP head"):
        load(target[1], speculative_config=MTP)


@pytest.mark.parametrize(
    ("dropped", "changes", "message"),
    [
        ("mtp.", {}, "it has no mtp.fc.weight"),
        ("mtp.layers.0.mlp.up_proj", {}, "mtp.layers.0.mlp.up_proj.weight is missing"),
        ("nothing", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers is 2"),
        ("nothing", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings is true"),
    ],
)
def test_a_missing_or_unknown_mtp_head_is_refused_only_when_asked_for(tmp_path, dropped, changes, message):
    checkpoint, _ = make_qwen_mtp("qwen3_5", "bf16", "apart", **changes)
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if dropped not in name}
    load(checkpoint.write(tmp_path))
    with pytest.raises(nybble.Error, match=message):
        load(tmp_path, speculative_config=MTP)


def _make_dspark(checkpoint):
    checkpoint.tensors["mtp.0.main_proj.weight"] = checkpoint.tensors.pop("mtp.0.e_proj.weight")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (_set(dspark_block_size=5), "dspark_block_size belongs to DSpark"),
        (_make_dspark, "mtp.0.main_proj belongs to DSpark"),
        (_drop("mtp.0.e_proj.weight"), "it has no mtp.0.e_proj.weight"),
        (_set(), "mtp.0.enorm.weight is missing"),
    ],
)
def test_deepseek_v4_without_a_whole_mtp_block_is_refused(tmp_path, edit, message):
    checkpoint = deepseek_v4.make_checkpoint(num_hidden_layers=1)
    edit(checkpoint)
    with pytest.raises(nybble.Error, match=message):
        load(checkpoint.write(tmp_path), speculative_config=MTP)


def test_eagle3_is_refused_for_deepseek_v4():
    with pytest.raises(nybble.Error, match="eagle3 does not support DeepseekV4ForCausalLM"):
        nybble.plan("deepseek-v4-flash", "h200", speculative_config=MTP | {"method": "eagle3"})


def plan(model, config):
    return Planner.open(model, "h100", speculative_config=config).for_engine()


def drafter_products(model, config):
    operations = plan(model, config)["operations"]
    return {
        row["role"].removeprefix("drafter_"): row["problem"].split(",")[0]
        for row in operations
        if row["role"].startswith("drafter_") and row["op"] == "linear"
    }


def test_a_large_head_becomes_nvfp4_and_the_rest_fp8():
    config = MTP | {"method": "eagle3"}
    assert drafter_products("gpt-oss-20b", config) == {
        "fc": "fp8 8640 -> 2880",
        "qkv": "fp8 5760 -> 5120",
        "attention_output": "fp8 4096 -> 2880",
        "gate_up": "fp8 2880 -> 17280",
        "down": "fp8 17280 -> 2880",
        "head": "nvfp4 2880 -> 32000",
    }
    exact = drafter_products("gpt-oss-20b", config | {"quantization": "none"})
    assert {problem.split()[0] for problem in exact.values()} == {"bf16"}


def test_a_quantised_head_and_the_embedding_are_held_once():
    plain, drafting = (plan("qwen3.6-35b-a3b", config) for config in (None, MTP))
    # 845 million weights in FP8, and their scales. A second head would add 286 MB.
    assert drafting["weight_bytes"] - plain["weight_bytes"] == pytest.approx(845e6, rel=0.05)


def test_a_drafter_neither_meets_nor_fails_a_request_for_quantised_activations(target):
    options = {"activations": "fp8", "speculative_config": MTP | {"method": "eagle3"}}
    with pytest.raises(nybble.Error, match="no layer can take them"):
        Planner.open(target[1], "h100", **options).for_engine()
    warnings = Planner.open("gpt-oss-20b", "h100", **options).for_engine()["warnings"]
    assert not any("activations stay in 16 bits" in warning for warning in warnings)


def test_published_eagle3_configs(shared_dir):
    head = shared_dir / "configs/SpecForge--gpt-oss-20B-eagle3"
    generated = drafter_products("gpt-oss-20b", MTP | {"method": "eagle3"})
    assert drafter_products("gpt-oss-20b", eagle3_config(head)) == generated
    with pytest.raises(nybble.Error, match="this head is for another model"):
        drafter_products("qwen3-30b-a3b", eagle3_config(head))
    head = shared_dir / "configs/SpecForge--qwen3-30B-A3B-eagle3.1"
    assert drafter_products("qwen3-30b-a3b", eagle3_config(head))["fc"] == "fp8 6144 -> 2048"
    with pytest.raises(nybble.Error, match="DFlash"):
        drafter_products(
            "qwen3.6-35b-a3b", eagle3_config(shared_dir / "configs/SpecForge--qwen3.5-35b-a3b-dflash")
        )
