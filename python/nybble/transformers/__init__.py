"""Swaps nybble's kernels into a transformers model, for inference."""

from nybble.transformers._accelerate import Report, accelerate

__all__ = ["Report", "accelerate"]

# Tracebacks and pickles should carry the public name.
Report.__module__ = __name__
