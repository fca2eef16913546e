"""nybble's FP4 layers and fused kernels for PyTorch, for inference."""

from nybble.torch._mhc import hc_split_sinkhorn, mhc_fused_post_pre, mhc_head, mhc_post, mhc_pre
from nybble.torch._modules import Linear, MoE
from nybble.torch._quantize import (
    mxfp4_dequant,
    mxfp4_quant,
    mxfp8_dequant,
    mxfp8_quant,
    scaled_fp4_dequant,
    scaled_fp4_experts_dequant,
    scaled_fp4_experts_quant,
    scaled_fp4_quant,
    silu_and_mul,
    silu_and_mul_scaled_fp4_experts_quant,
    silu_and_mul_scaled_fp4_quant,
)
from nybble.torch._weights import QuantizedWeight

__all__ = [
    "Linear",
    "MoE",
    "QuantizedWeight",
    "hc_split_sinkhorn",
    "mhc_fused_post_pre",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mxfp4_dequant",
    "mxfp4_quant",
    "mxfp8_dequant",
    "mxfp8_quant",
    "scaled_fp4_dequant",
    "scaled_fp4_experts_dequant",
    "scaled_fp4_experts_quant",
    "scaled_fp4_quant",
    "silu_and_mul",
    "silu_and_mul_scaled_fp4_experts_quant",
    "silu_and_mul_scaled_fp4_quant",
]

# Tracebacks and pickles should carry the public names.
Linear.__module__ = MoE.__module__ = QuantizedWeight.__module__ = __name__
