"""Checks a whole model, since some make a layer's method without asking their config."""

import re

import torch

from nybble._plugins.dialects import SUPPORTED, method_name
from nybble._plugins.engines import Engine
from nybble._plugins.method import PackingMethod


def audit(engine: Engine, model: torch.nn.Module, checkpoint: str, is_draft: bool) -> None:
    """`checkpoint` says how it is quantised. A draft model need not be, though it has its target's flags."""
    is_used = False
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        kind = method_name(method, layer)
        if isinstance(method, PackingMethod):
            is_used = True
        elif "fp4" in kind.lower() and not re.search("Embedding|KVCache", kind):  # These have no products.
            engine.refuse(f"{name} would run on {engine.name}'s {kind}, which nybble cannot replace there")
    if not is_used and not is_draft:
        engine.refuse(
            f"the checkpoint is {checkpoint}, with no layer for nybble, which reads only {SUPPORTED}"
        )
