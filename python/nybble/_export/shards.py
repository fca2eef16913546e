"""Streams tensors into safetensors files. The safetensors package would need a whole shard in memory."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

Sink = Callable[[str, bytes], None]
"""Takes the next bytes of the named tensor."""

_ALIGNMENT = 8


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    size: int  # in bytes


def write(
    folder: Path,
    parts: list[list[Tensor]],
    produce: Callable[[int, Sink], None],
    max_shard_bytes: int,
    progress: Callable[[int], None],
) -> None:
    """`produce(index, sink)` gives the bytes of `parts[index]`. A part is never split between shards."""
    sizes = [sum(tensor.size for tensor in part) for part in parts]
    shards = _divide(sizes, max_shard_bytes)
    weight_map: dict[str, str] = {}
    done = 0
    for number, indices in enumerate(shards, start=1):
        name = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        tensors = [tensor for index in indices for tensor in parts[index]]
        weight_map.update((tensor.name, name) for tensor in tensors)
        with _open_shard(folder / name, tensors) as sink:
            for index in indices:
                produce(index, sink)
                done += sizes[index]
                progress(done)
    if len(shards) > 1:
        contents = {"metadata": {"total_size": done}, "weight_map": dict(sorted(weight_map.items()))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2) + "\n")


def _divide(sizes: list[int], limit: int) -> list[list[int]]:
    shards: list[list[int]] = []
    room = 0
    for index, size in enumerate(sizes):
        if not shards or size > room:
            shards.append([])
            room = limit
        shards[-1].append(index)
        room -= size
    return shards


@contextmanager
def _open_shard(path: Path, tensors: list[Tensor]) -> Iterator[Sink]:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    cursors: dict[str, int] = {}
    end = 0
    # The format allows no gaps, so only this order keeps every tensor aligned for readers that map it.
    for tensor in sorted(tensors, key=lambda tensor: -math.gcd(tensor.size, _ALIGNMENT)):
        start, end = end, end + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        cursors[tensor.name] = start
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _ALIGNMENT)

    with path.open("wb") as file:
        data_start = file.write(len(header).to_bytes(8, "little") + header)

        def sink(name: str, data: bytes) -> None:
            file.seek(data_start + cursors[name])
            cursors[name] += file.write(data)

        yield sink
