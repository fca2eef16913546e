"""Which format attention's projections take when a model is quantised as it loads."""

import pytest

import nybble
from checkpoints import TOKENS, load, make_checkpoint


def planned_formats(folder, **options):
    operations = nybble.plan(folder, "cpu", **options)["operations"]
    formats = {entry["role"]: entry["problem"].split()[0] for entry in operations}
    return [formats["qkv"], formats["attention_output"], formats.get("experts") or formats["down"]]


@pytest.mark.parametrize(
    ("family", "options", "attention", "rest"),
    [
        ("qwen3_moe", {"quantize": "nvfp4"}, "fp8", "nvfp4"),
        ("granitemoe", {"quantize": "mxfp4"}, "fp8", "mxfp4"),
        ("qwen3_moe", {"quantize": "nvfp4", "quantize_attention": "nvfp4"}, "nvfp4", "nvfp4"),
        ("qwen3_moe", {"quantize": "nvfp4", "quantize_attention": "bf16"}, "bf16", "nvfp4"),
        ("qwen3_moe", {"quantize_attention": "fp8"}, "fp8", "bf16"),
        ("llama", {"quantize": "nvfp4"}, "nvfp4", "nvfp4"),
        ("llama", {"quantize": "nvfp4", "quantize_attention": "fp8"}, "fp8", "nvfp4"),
    ],
)
def test_the_formats(tmp_path, family, options, attention, rest):
    assert planned_formats(make_checkpoint(family).write(tmp_path), **options) == [attention, attention, rest]


@pytest.mark.filterwarnings("error::UserWarning")
def test_stored_fp4_attention_yields_to_the_default_but_not_to_a_request(tmp_path):
    folder = make_checkpoint("qwen3_moe", "modelopt").write(tmp_path)
    assert (load(folder, quantize="nvfp4").logits(TOKENS) == load(folder).logits(TOKENS)).all()
    with pytest.raises(nybble.Error, match=r"fp8: .*q_proj.weight is already nvfp4"):
        load(folder, quantize_attention="fp8")
    with pytest.raises(
        nybble.Error, match="quantize_attention must be nvfp4, mxfp4, fp8 or bf16, not 'int4'"
    ):
        load(folder, quantize_attention="int4")
