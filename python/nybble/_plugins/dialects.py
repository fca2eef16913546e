"""The FP4 dialects: what the engines' loaders call each tensor, and which dialect a layer is in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nybble._plugins.engines import Engine


@dataclass(frozen=True)
class Dialect:
    name: str
    format: str
    codes: str  # This and the next two name parameters. Block scales are always "weight_scale".
    global_scale: str | None = None
    input_scale: str | None = None  # Loaded, and not used: activations stay in 16 bits.
    global_scale_divides: bool = False

    @property
    def block(self) -> int:
        return 16 if self.format == "nvfp4" else 32

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.format == "nvfp4" else torch.uint8


MODELOPT = Dialect("ModelOpt NVFP4", "nvfp4", "weight", "weight_scale_2", "input_scale")
COMPRESSED_NVFP4 = Dialect(
    "compressed-tensors NVFP4", "nvfp4", "weight_packed", "weight_global_scale", "input_global_scale", True
)
COMPRESSED_MXFP4 = Dialect("compressed-tensors MXFP4", "mxfp4", "weight_packed")
# The only one whose experts have biases, and whose gate and up rows alternate.
GPT_OSS = Dialect("gpt-oss MXFP4", "mxfp4", "weight")

SUPPORTED = "ModelOpt's NVFP4, compressed-tensors' NVFP4 and MXFP4, and gpt-oss's MXFP4"


def method_name(method: object, layer: object) -> str:
    """That of its class, or for compressed-tensors, whose methods only delegate, of the layer's scheme."""
    kind = type(method).__name__
    if (scheme := getattr(layer, "scheme", None)) is None:
        return kind
    only_delegates = kind in ("CompressedTensorsLinearMethod", "CompressedTensorsFusedMoEMethod")
    return type(scheme).__name__ if only_delegates else f"{kind} with {type(scheme).__name__}"


def dialect_of(
    engine: Engine, known: Mapping[str, Dialect], method: Any, layer: Any, name: str
) -> Dialect | None:
    """Of the layer that the engine would give `method`, or None if its weights are not FP4.

    `known` goes by `method_name`. Subclasses do not count: they may store or run the weights differently.
    """
    kind = method_name(method, layer)
    dialect = known.get(kind)
    if dialect is None and "fp4" in kind.lower():
        engine.refuse(f"{name} needs {engine.name}'s {kind}, and nybble reads only {SUPPORTED}")
    if dialect is MODELOPT:
        settings = getattr(method, "quant_config", None) or method.ctx  # the latter since vLLM 0.36
        features = {
            f"NVFP4 in blocks of {settings.group_size}": settings.group_size != MODELOPT.block,
            "AWQ's scales on the input": getattr(settings, "is_awq", False),
            "quantising while loading": not getattr(settings, "is_checkpoint_nvfp4_serialized", True),
        }
        engine.refuse_any(features, name)
    return dialect
