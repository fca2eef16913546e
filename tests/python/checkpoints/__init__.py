"""Tiny two-layer checkpoints in every dialect, and what transformers computes from the same weights."""

import torch

import nybble

from .dialects import Checkpoint, make_checkpoint
from .families import FAMILIES, HYBRIDS, TOKENS, VOCABULARY
from .oracle import (
    assert_agrees,
    build_oracle,
    decoding_errors,
    is_within_tolerance,
    position_errors,
    run_oracle,
)

__all__ = [
    "FAMILIES",
    "HYBRIDS",
    "TOKENS",
    "VOCABULARY",
    "Checkpoint",
    "assert_agrees",
    "build_oracle",
    "decoding_errors",
    "is_within_tolerance",
    "load",
    "make_byte_checkpoint",
    "make_checkpoint",
    "position_errors",
    "run_oracle",
]


def make_byte_checkpoint(family):
    """It has room for a token for every byte."""

    def double_vocabulary(name, weight):
        has_token_rows = name in ("model.embed_tokens.weight", "lm_head.weight")
        return torch.cat([weight, weight.flip(1)]) if has_token_rows else weight

    return make_checkpoint(family, edit=double_vocabulary, vocab_size=2 * VOCABULARY)


def load(folder, device="reference", **options):
    return nybble.LLM(str(folder), device=device, **{"max_model_len": 128} | options)
