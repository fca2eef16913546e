"""Quantisers that share no code with nybble's."""

from dataclasses import dataclass

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass
class Quantized:
    codes: torch.Tensor  # uint8 [rows, columns / 2], the even column in the low nibble
    scales: torch.Tensor  # [rows, blocks]: float8_e4m3fn for NVFP4, uint8 for MXFP4
    global_scale: torch.Tensor | None = None  # float32 [], multiplies

    def values(self):
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1).long()
        blocks = torch.cat([_E2M1, -_E2M1])[codes].reshape(*self.scales.shape, -1)
        if self.global_scale is None:
            return (blocks.double() * 2.0 ** (self.scales.double()[..., None] - 127)).float().flatten(1)
        return (blocks * self.scales.float()[..., None] * self.global_scale).flatten(1)


def _pack(blocks, scales):
    scaled = (blocks / scales[..., None]).nan_to_num().flatten(1)
    codes = torch.bucketize(scaled.abs(), (_E2M1[1:] + _E2M1[:-1]) / 2) + 8 * (scaled < 0)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)


def nvfp4(weight, global_scale=None):
    if global_scale is None:
        global_scale = weight.abs().max() / (6 * 448)
    blocks = weight.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(-1) / (6 * global_scale)).clamp(max=448).to(torch.float8_e4m3fn)
    return Quantized(_pack(blocks, scales.float() * global_scale), scales, global_scale)


def mxfp4(weight):
    blocks = weight.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil().clamp(min=-127)
    return Quantized(_pack(blocks, 2.0**exponents), (exponents + 127).to(torch.uint8))


def fp8(weight, block, scale_type=torch.float32):
    """Codes, a grid of scales with one for each block of (rows, columns), and the values that they give."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.abs(), (0, -columns % block[1], 0, -rows % block[0]))
    scales = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3)) / 448
    # Blocks of a random matrix have much the same largest value, which would hide a wrong index.
    scales *= 1 + torch.arange(scales.numel()).reshape(scales.shape) % 7
    if scale_type == torch.float8_e8m0fnu:
        scales = 2.0 ** scales.log2().ceil()
    scales = scales.to(scale_type)
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def on_grid(weight, format):
    """Weights that both `format` and bf16 hold exactly, so that any sound quantiser keeps them."""
    if format == "mxfp4":
        return mxfp4(weight).values()
    # A power of two that clips the largest block, so that a quantiser derives the same global scale.
    return nvfp4(weight, 2.0 ** (weight.abs().max() / (6 * 448)).log2().floor()).values()


def off_grid(weight, format):
    """Shrinks all but each block's largest value by 2%, which quantising to `format` undoes."""
    blocks = weight.unflatten(1, (-1, 32 if format == "mxfp4" else 16))
    largest = blocks.abs() == blocks.abs().amax(-1, keepdim=True)
    return torch.where(largest, blocks, blocks * 0.98).flatten(1)
