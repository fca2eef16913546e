"""Random FP4 weights in checkpoint order, and the values that they stand for."""

import math
from dataclasses import dataclass

import torch

BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32}

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODE_DEVIATION = math.sqrt(sum(value**2 for value in _MAGNITUDES) / len(_MAGNITUDES))


def fp4_bytes(format: str, weights: int) -> int:
    return weights // 2 + weights // BLOCK_SIZES[format]


@dataclass(frozen=True)
class Matrices:
    """A stack of [rows, columns] weights."""

    format: str
    codes: torch.Tensor  # uint8 [count, rows, columns / 2], the even column in the low nibble
    scales: torch.Tensor  # uint8 [count, rows, columns / block size]
    global_scales: torch.Tensor | None  # float32 [count], for NVFP4
    bias: torch.Tensor | None  # bfloat16 [count, rows]

    def values(self) -> torch.Tensor:
        """float32 [count, rows, columns]."""
        table = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=self.codes.device)
        values = table[self.nibbles().int()].view(*self.scales.shape, -1)
        if self.global_scales is None:
            scales = torch.exp2(self.scales.float() - 127)
        else:
            scales = self.scales.view(torch.float8_e4m3fn).float() * self.global_scales[:, None, None]
        return values.mul_(scales[..., None]).flatten(-2)

    def nibbles(self) -> torch.Tensor:
        """uint8 [count, rows, columns]."""
        return torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)

    def select_rows(self, rows: slice | torch.Tensor) -> "Matrices":
        bias = None if self.bias is None else self.bias[:, rows]
        return Matrices(self.format, self.codes[:, rows], self.scales[:, rows], self.global_scales, bias)


def random_matrices(
    format: str, count: int, rows: int, columns: int, bias: bool, generator: torch.Generator
) -> Matrices:
    """Their deviation is near 1 / √columns, which keeps activations near unit size."""
    device = generator.device

    def random_bytes(low: int, high: int, width: int) -> torch.Tensor:
        size = (count, rows, width)
        return torch.randint(low, high + 1, size, dtype=torch.uint8, device=device, generator=generator)

    def random_units(*size: int) -> torch.Tensor:
        return torch.rand(size, device=device, generator=generator)

    scale = 1 / (_CODE_DEVIATION * math.sqrt(columns))
    blocks = columns // BLOCK_SIZES[format]
    global_scales = None
    if format == "mxfp4":
        exponent = 127 + math.floor(math.log2(scale))
        scales = random_bytes(exponent - 1, exponent + 1, blocks)
    else:
        scales = random_bytes(0x6E, 0x7E, blocks)  # 112 to 448: quantisers use the top of E4M3's range
        global_scales = (0.75 + random_units(count) / 2) * (scale / 256)
    biases = ((random_units(count, rows) - 0.5) / 2).bfloat16() if bias else None
    return Matrices(format, random_bytes(0, 255, columns // 2), scales, global_scales, biases)
