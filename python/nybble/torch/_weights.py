"""Checkpoint-order weights, and their way to the core."""

from collections.abc import Mapping

import torch

from nybble import _arguments, _core
from nybble._core import Error
from nybble.torch import _checks, _launch

# The columns that share a scale, and the scales' own dtype.
_BLOCKS = {"nvfp4": (16, torch.float8_e4m3fn), "mxfp4": (32, torch.float8_e8m0fnu)}
_FP8_BLOCK = 128


class QuantizedWeight:
    """An FP4 or FP8 weight in checkpoint order: [E, N, K] for E experts, or [N, K] for one projection.

    Args:
        format: "nvfp4", "mxfp4" or "fp8".
        codes: uint8 or float4_e2m1fn_x2 [E, N, K/2], with the even column in the low nibble.
            For FP8, uint8 or float8_e4m3fn [E, N, K].
        scales: NVFP4's E4M3 [E, N, K/16] or MXFP4's UE8M0 [E, N, K/32], as uint8 or their float8 dtype.
            For FP8, floats that multiply: [E], [E, N, 1] for rows, or [E, ⌈N/128⌉, ⌈K/128⌉] for blocks.
        global_scale: NVFP4 only. It multiplies the weights: a tensor [E], or one number for all.
        input_scale: NVFP4 only, for FP4 activations: their calibrated global scale, in the same form.
    """

    def __init__(
        self,
        format: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | float | None = None,
        *,
        input_scale: torch.Tensor | float | None = None,
    ) -> None:
        _checks.choice("format", format, dict.fromkeys([*_BLOCKS, "fp8"]))
        _checks.device(
            "scales", _checks.tensor("scales", scales).device, _checks.tensor("codes", codes).device
        )
        if codes.dim() not in (2, 3) or codes.numel() == 0:
            columns = "K" if format == "fp8" else "K/2"
            raise Error(
                f"codes must be [E, N, {columns}] or [N, {columns}] and not empty, not {list(codes.shape)}"
            )
        self._format = format
        self._scales = _fp8_scales(codes, scales) if format == "fp8" else _fp4_scales(format, codes, scales)
        self._codes = codes.detach().view(torch.uint8)
        experts = len(codes) if codes.dim() == 3 else 1
        if format == "nvfp4" and global_scale is None:
            raise Error("nvfp4 needs a global_scale")
        self._global_scales = _nvfp4_scales("global_scale", format, global_scale, experts) or [1.0] * experts
        self._input_scales = _nvfp4_scales("input_scale", format, input_scale, experts) or [0.0] * experts

    @classmethod
    def quantize(cls, format: str, weight: torch.Tensor) -> "QuantizedWeight":
        """Quantises float weights [E, N, K] or [N, K] to FP4 as `nybble run --quantize` does, on the host.

        The result is on the weights' device. For NVFP4, each expert gets its own global scale.
        """
        return quantize_weight("weight", format, weight)

    @property
    def format(self) -> str:
        return self._format

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that the codes stand for: (E, N, K) or (N, K)."""
        *leading, row_bytes = self._codes.shape
        return (*leading, row_bytes if self._format == "fp8" else 2 * row_bytes)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format!r}, shape={self.shape}, device='{self.device}')"


def quantize_weight(name: str, format: str, weight: torch.Tensor) -> QuantizedWeight:
    block, _ = _checks.choice("format", format, _BLOCKS)
    _checks.dtype(name, _checks.tensor(name, weight), _checks.FLOATS)
    if weight.dim() not in (2, 3) or weight.numel() == 0:
        raise Error(f"{name} must be [E, N, K] or [N, K] and not empty, not {list(weight.shape)}")
    matrices = weight.detach() if weight.dim() == 3 else weight.detach()[None]
    experts, rows, columns = matrices.shape
    codes, scales = (
        torch.empty(experts, rows, columns // share, dtype=torch.uint8, device="cpu") for share in (2, block)
    )
    global_scales = torch.empty(experts, dtype=torch.float32, device="cpu")
    for expert in range(experts):
        matrix = matrices[expert].cpu().contiguous()
        global_scales[expert] = _core.quantize_weight(
            f"{name}[{expert}]" if weight.dim() == 3 else name,
            _launch.view(matrix),
            format,
            codes[expert].data_ptr(),
            scales[expert].data_ptr(),
        )
    codes, scales = (part.view(*weight.shape[:-1], -1).to(weight.device) for part in (codes, scales))
    return QuantizedWeight(format, codes, scales, global_scales if format == "nvfp4" else None)


def _fp4_scales(format: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """As bytes."""
    block, scale_dtype = _BLOCKS[format]
    _checks.dtype("codes", codes, (torch.uint8, torch.float4_e2m1fn_x2))
    _checks.dtype("scales", scales, (torch.uint8, scale_dtype))
    columns = 2 * codes.shape[-1]
    if columns % block:
        raise Error(f"codes has {columns} columns, but {format} needs a multiple of its block size, {block}")
    _checks.shape("scales", scales.shape, (*codes.shape[:-1], columns // block))
    return scales.detach().view(torch.uint8)


def _fp8_scales(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """As a float32 grid for each matrix."""
    _checks.dtype("codes", codes, (torch.uint8, torch.float8_e4m3fn))
    _checks.dtype("scales", scales, (*_checks.FLOATS, torch.float8_e8m0fnu))
    *experts, rows, columns = codes.shape
    blocks = [-(-size // _FP8_BLOCK) for size in (rows, columns)]
    if list(scales.shape) == experts:
        scales = scales[..., None, None]
    elif list(scales.shape) in ([*experts, 1], [*experts, rows]):
        scales = scales[..., None]
    if list(scales.shape) not in ([*experts, 1, 1], [*experts, rows, 1], [*experts, *blocks]):
        raise Error(
            f"scales must have shape {experts} for tensors, {[*experts, rows, 1]} for rows or "
            f"{[*experts, *blocks]} for blocks of 128 x 128, not {list(scales.shape)}"
        )
    return scales.detach().float()


def _nvfp4_scales(name: str, format: str, value: object, experts: int) -> list[float] | None:
    """One for each expert."""
    if value is None:
        return None
    if format != "nvfp4":
        raise Error(f"{format} has no {name}")
    if not isinstance(value, torch.Tensor):
        return [_arguments.number(name, value)] * experts
    per_expert = value.expand(experts) if value.dim() == 0 else value
    return _checks.host_floats(name, per_expert, (experts,)).tolist()


def check_weight(name: str, value: object, *dimensions: str) -> QuantizedWeight:
    if not isinstance(value, QuantizedWeight):
        raise Error(f"{name} must be a QuantizedWeight, not {type(value).__name__}")
    if len(value.shape) != len(dimensions):
        raise Error(f"{name} must have shape [{', '.join(dimensions)}], not {list(value.shape)}")
    return value


class HostWeights:
    """Describes weights to the core, and keeps alive the host memory that the descriptions point to."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []

    def stack(
        self,
        routed: Mapping[str, QuantizedWeight],
        biases: Mapping[str, torch.Tensor | None],
        shared: Mapping[str, QuantizedWeight],
    ) -> _core.WeightStack:
        """One projection, or gate and up, by argument name. The shared expert, if any, comes last."""
        experts = [*self._by_expert(routed), *self._by_expert(shared)]
        first = next(iter(routed.values()))
        bias = _stack_biases(biases, first.shape[:-1])
        if bias and shared:
            bias += [0.0] * (len(routed) * first.shape[-2])
        matrices = [matrix for expert in experts for matrix in expert]
        return _core.WeightStack(matrices, first.format, len(experts), len(routed) == 2, bias)

    def join(self, parts: Mapping[str, QuantizedWeight], bias: torch.Tensor | None) -> _core.WeightStack:
        """A linear layer's weights, by name, in the order of their rows."""
        (matrices,) = self._by_expert(parts)
        rows = sum(part.shape[0] for part in parts.values())
        format = next(iter(parts.values())).format
        return _core.WeightStack(list(matrices), format, 1, False, _stack_biases({"bias": bias}, (rows,)))

    def _by_expert(self, weights: Mapping[str, QuantizedWeight]) -> list[tuple[_core.WeightMatrix, ...]]:
        return list(zip(*(self._matrices(name, weight) for name, weight in weights.items()), strict=True))

    def _matrices(self, name: str, weight: QuantizedWeight) -> list[_core.WeightMatrix]:
        rows, columns = weight.shape[-2:]
        codes, scales = (
            part.cpu().contiguous().view(-1, *part.shape[-2:]) for part in (weight._codes, weight._scales)
        )
        self._tensors += [codes, scales]

        def describe(expert: int) -> _core.WeightMatrix:
            label = f"{name}[{expert}]" if len(weight.shape) == 3 else name
            place = rows, columns, codes[expert].data_ptr(), scales[expert].data_ptr()
            if weight.format != "fp8":
                factors = weight._global_scales[expert], weight._input_scales[expert]
                return _core.WeightMatrix(label, weight.format, *place, *factors)
            _, grid_rows, grid_columns = scales.shape
            rows_per_scale = rows if grid_rows == 1 else 1 if grid_rows == rows else _FP8_BLOCK
            return _core.WeightMatrix.fp8(label, *place, rows_per_scale, grid_columns)

        return [describe(expert) for expert in range(len(codes))]


def _stack_biases(biases: Mapping[str, torch.Tensor | None], shape: tuple[int, ...]) -> list[float]:
    if all(bias is None for bias in biases.values()):
        return []
    zeros = torch.zeros(shape, dtype=torch.float32, device="cpu")
    parts = [
        zeros if bias is None else _checks.host_floats(name, bias, shape) for name, bias in biases.items()
    ]
    return torch.cat(parts, dim=-1).flatten().tolist()
