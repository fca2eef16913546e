"""nybble's FP4 layers as PyTorch modules, for inference on CPU and CUDA tensors."""

from nybble.torch._modules import Linear, MoE
from nybble.torch._weights import QuantizedWeight

__all__ = ["Linear", "MoE", "QuantizedWeight"]

# Tracebacks and pickles should carry the public names.
Linear.__module__ = MoE.__module__ = QuantizedWeight.__module__ = __name__
