"""OpenAI's dialect for gpt-oss: a layer's MXFP4 experts are fused tensors, and all else is plain."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from nybble._export.shards import Part, Sink, Tensor
from nybble._export.weights import Group, Weights

_BLOCK_SIZE = 32


def parts(weights: Weights) -> list[Part]:
    fused: dict[str, list[Group]] = defaultdict(list)
    for group in weights.groups:
        module, _expert, projection = group.matrices[0].module.rsplit(".", 2)
        fused[f"{module}.{'down_proj' if projection == 'down_proj' else 'gate_up_proj'}"].append(group)
    return [
        Part(_tensors(name, experts), partial(_produce, name, experts)) for name, experts in fused.items()
    ]


def describe() -> dict[str, Any]:
    """The quantization_config."""
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": plain}


def _tensors(name: str, experts: list[Group]) -> list[Tensor]:
    matrices = experts[0].matrices
    shape = [len(experts), sum(matrix.rows for matrix in matrices), matrices[0].columns // _BLOCK_SIZE]
    blocks = shape[0] * shape[1] * shape[2]
    return [
        Tensor(f"{name}_blocks", "U8", [*shape, _BLOCK_SIZE // 2], blocks * _BLOCK_SIZE // 2),
        Tensor(f"{name}_scales", "U8", shape, blocks),
    ]


def _produce(name: str, experts: list[Group], sink: Sink) -> None:
    for expert in experts:
        codes, scales, _ = zip(*expert.quantize(), strict=True)
        sink(f"{name}_blocks", _alternate_rows(codes, expert.matrices[0].rows))
        sink(f"{name}_scales", _alternate_rows(scales, expert.matrices[0].rows))


def _alternate_rows(matrices: Sequence[bytes], rows: int) -> bytes:
    """Gate's first row, up's first row, gate's second, and so on."""
    import numpy as np  # It would add a third to the start of every command.

    return np.hstack([np.frombuffer(matrix, np.uint8).reshape(rows, -1) for matrix in matrices]).tobytes()
