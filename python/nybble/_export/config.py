"""The config.json of a compressed-tensors checkpoint."""

from pathlib import Path
from typing import Any

from nybble._core import Error
from nybble._files import is_present, read_optional_json

# What compressed-tensors calls each format, and how it describes the weights.
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
    "fp8": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
}


def read_plain(folder: Path) -> dict[str, Any]:
    """The config of a checkpoint that declares no quantisation, whose settings ours would replace."""
    config = read_optional_json(folder / "config.json")
    declarations = [key for key in ("quantization_config", "compression_config") if config.pop(key, None)]
    if is_present(folder / "hf_quant_config.json"):
        declarations.append("hf_quant_config.json")
    if declarations:
        raise Error(
            f"the model is already quantised (it has {declarations[0]}); start from a plain checkpoint"
        )
    return config


def quantized(plain: dict[str, Any], format: str, tensor_names: set[str]) -> dict[str, Any]:
    config = plain | {"quantization_config": _describe(format, tensor_names)}
    if format != "fp8":
        # compressed-tensors expands FP4 to bf16, and transformers needs the other tensors to be of that type.
        config |= dict.fromkeys(
            [key for key in ("dtype", "torch_dtype") if key in plain] or ["dtype"], "bfloat16"
        )
    return config


def _describe(format: str, tensor_names: set[str]) -> dict[str, Any]:
    """The quantization_config for these tensors. Activations stay as they are, as with --quantize."""
    name, weights = FORMATS[format]
    plain_modules = {
        tensor.removesuffix(".weight")
        for tensor in tensor_names
        if tensor.endswith(".weight")
        and not tensor.endswith("norm.weight")
        and f"{tensor}_scale" not in tensor_names
    }
    group = {
        "targets": ["Linear"],
        "format": name,
        "weights": {"type": "float", "symmetric": True, "dynamic": False, **weights},
        "input_activations": None,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(plain_modules | {"lm_head"}),  # A tied head has no tensor.
        "kv_cache_scheme": None,
    }
