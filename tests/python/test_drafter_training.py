"""The scripts that train and measure an EAGLE-3 head, on a tiny Granite."""

import json
import re
from pathlib import Path

import torch

from checkpoints import VOCABULARY, make_checkpoint
from checkpoints.threads import one_thread
from text_files import TEMPLATE, write_byte_tokenizer


def _favour_a_few_tokens(name, weight):
    """So that a head is often right after a few steps of training."""
    if name != "model.embed_tokens.weight":
        return weight
    weight = torch.cat([weight, weight.flip(1)])
    weight[100:104] *= 30
    weight[104:108] = -weight[100:104]
    return weight


def test_nybble_accepts_as_many_drafts_as_torch(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.eagle3 import measure, replies, train

    checkpoint = make_checkpoint(
        "granitemoe",
        edit=_favour_a_few_tokens,
        vocab_size=2 * VOCABULARY,
        num_hidden_layers=4,
        max_position_embeddings=512,
    )
    model = write_byte_tokenizer(checkpoint.write(tmp_path / "model"), chat_template=TEMPLATE)
    questions = tmp_path / "test.jsonl"
    questions.write_text(
        "".join(f"{json.dumps({'question': str(7**n)[:9]})}\n" for n in range(replies.HELD_OUT + 2))
    )
    common = [
        str(questions),
        str(tmp_path / "head"),
        f"--model={model}",
        "--device=cpu",
        "--max-tokens=40",
        "--max-num-seqs=8",
    ]
    with one_thread():
        train.main([*common, "--draft-vocabulary=16", "--batch-size=2", "--steps=12"])
        measure.main([*common, "--questions=6", "--draft-quantization=none"])
    in_nybble, in_torch = map(float, re.findall(r"([\d.]+) a step", capsys.readouterr().out))
    assert in_nybble > 1
    assert abs(in_nybble / in_torch - 1) < 0.03
