"""Tiny two-layer checkpoints in every dialect, and what transformers computes from the same weights."""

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
    "make_checkpoint",
    "position_errors",
    "run_oracle",
]


def load(folder, device="reference", **options):
    return nybble.LLM(str(folder), device=device, **{"max_model_len": 128} | options)
