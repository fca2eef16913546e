"""From MODEL to the finished folder, refusing what it can before any weights are downloaded or read."""

import json
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from nybble._checkpoint import Checkpoint, require_weights
from nybble._core import Error
from nybble._export import files, readers, shards, staging
from nybble._export.weights import Weights
from nybble._files import is_present, read_optional_json
from nybble._terminal import byte_size


class Saved(NamedTuple):
    size: int  # of the tensors, in bytes
    formats: dict[str, str]  # of each role that is quantised
    stopped_readers: list[str]


def save_quantized(
    model: str,
    destination: str,
    format: str,
    *,
    attention: str | None = None,
    head: str | None = None,
    revision: str | None,
    overwrite: bool,
    max_shard_bytes: int,
    progress: Callable[[int, int], None],
) -> Saved:
    require_weights(model)
    source = Checkpoint(
        model, revision=revision, quantize=format, quantize_attention=attention, quantize_head=head
    )
    architecture = source.model.architecture
    if architecture == "DeepseekV4ForCausalLM":
        raise Error(
            f"a quantised {architecture} cannot be saved; use its published checkpoint, "
            "or quantise this one as it loads, with --quantize"
        )
    attention = attention or readers.default_attention(architecture, format)
    plain_config = _read_plain_config(source.folder)
    target = staging.resolve(destination)
    with staging.staged_folder(target, source=source.folder, overwrite=overwrite) as folder:
        source.fetch_matching(files.COMPANIONS)
        files.copy_companions(source.folder, folder)
        if not (folder / "tokenizer.json").exists():
            warnings.warn(f"no tokenizer.json was found for {model}, so {destination} has none", stacklevel=1)
        source.fetch_weights()
        weights = Weights(source.folder, format, attention, head)
        for message in weights.warnings:
            warnings.warn(message, stacklevel=1)
        layout = readers.lay_out(architecture, plain_config, weights)
        size = sum(part.size for part in layout.parts)
        if size > (free := shutil.disk_usage(folder).free):
            raise Error(f"{destination} needs {byte_size(size)}, and its disk has {byte_size(free)} free")
        shards.write(
            folder,
            layout.parts,
            lambda done: progress(done, size),
            max_shard_bytes=max_shard_bytes,
            always_index=files.has_other_weights(target),
        )
        # Last, so that what a killed run leaves behind cannot be taken for a model.
        (folder / "config.json").write_text(json.dumps(layout.config, indent=2) + "\n")
    return Saved(size, weights.formats, layout.stopped_readers)


def _read_plain_config(folder: Path) -> dict[str, Any]:
    """The config of a checkpoint that declares no quantisation, whose settings ours would replace."""
    config = read_optional_json(folder / "config.json")
    declarations = [
        key
        for section in readers.sections(config)
        for key in ("quantization_config", "compression_config")
        if section.pop(key, None)
    ]
    if is_present(folder / "hf_quant_config.json"):
        declarations.append("hf_quant_config.json")
    if declarations:
        raise Error(
            f"the model is already quantised (it has {declarations[0]}); start from a plain checkpoint"
        )
    return config
