"""Engines of several ranks, and their processes."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

from checkpoints import load


@pytest.fixture(autouse=True)
def share_a_lone_gpu(monkeypatch):
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("NYBBLE_RANKS_SHARE_GPU", "1")
        monkeypatch.setenv("NCCL_IB_DISABLE", "1")


def load_ranks(folder, device, ranks, **options):
    if device == "cuda" and ranks > max(2, torch.cuda.device_count()):
        pytest.skip(f"there are not {ranks} GPUs, and more than two ranks on one take too long")
    return load(folder, device, tensor_parallel_size=ranks, **options)


def followers_of(leader=None):
    """Their process ids, in the order that they were started."""
    found = []
    for children in Path(f"/proc/{leader or os.getpid()}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                if b"follower.py" in Path(f"/proc/{child}/cmdline").read_bytes():
                    found.append(int(child))
    return found
