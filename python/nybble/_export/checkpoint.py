"""From MODEL to the finished folder, refusing what it can before any weights are downloaded or read."""

import json
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

from nybble import _core
from nybble._checkpoint import Checkpoint, require_weights
from nybble._core import Error
from nybble._export import config, shards, staging
from nybble._terminal import byte_size

# Not every file: a model's folder often holds other copies of the weights, and its card describes those.
_COMPANION_FILES = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
)


def save_quantized(
    model: str,
    destination: str,
    format: str,
    *,
    revision: str | None,
    overwrite: bool,
    max_shard_bytes: int,
    progress: Callable[[int, int], None],
) -> int:
    """Returns the bytes of the tensors written."""
    require_weights(model)
    source = Checkpoint(model, revision=revision, quantize=format)
    settings = config.read_plain(source.folder)
    with staging.staged_folder(destination, source=source.folder, overwrite=overwrite) as folder:
        source.fetch_matching(_COMPANION_FILES)
        _copy_companions(source.folder, folder)
        if not (folder / "tokenizer.json").exists():
            warnings.warn(f"no tokenizer.json was found for {model}, so {destination} has none", stacklevel=1)
        source.fetch_weights()
        export = _core.QuantizedExport(source.folder, format)
        for message in export.warnings:
            warnings.warn(message, stacklevel=1)
        parts = [[shards.Tensor(*fields) for fields in part] for part in export.parts()]
        tensors = [tensor for part in parts for tensor in part]
        size = sum(tensor.size for tensor in tensors)
        if size > (free := shutil.disk_usage(folder).free):
            raise Error(f"{destination} needs {byte_size(size)}, and its disk has {byte_size(free)} free")
        shards.write(folder, parts, export.produce, max_shard_bytes, lambda done: progress(done, size))
        if any(".experts." in tensor.name for tensor in tensors) and (
            format == "nvfp4" or settings.get("model_type") != "qwen3_moe"
        ):
            warnings.warn(
                "transformers 5.17 misreads these experts: it will load them and give wrong results. "
                "nybble and compressed-tensors read them correctly",
                stacklevel=1,
            )
        # Last, so that what a killed run leaves behind cannot be taken for a model.
        settings = config.quantized(settings, format, {tensor.name for tensor in tensors})
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    return size


def _copy_companions(source: Path, target: Path) -> None:
    for pattern in _COMPANION_FILES:
        for path in source.glob(pattern):
            if path.is_dir():
                continue
            if not path.is_file():
                raise Error(f"cannot copy {path}: it is not a regular file, or is a link that leads nowhere")
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
