// Eight E2M1 codes in one word, arranged so that eight instructions turn them into four bf16 pairs.
//
// A code's sign, exponent and mantissa, dropped onto bf16 bits 15, 8, 7 and 6, read as its value times
// 2^-126. Three pairs are stored in that pattern, rotated by 0, 3 and 6 bits. The fourth takes the bits left
// over (0, 1, 3 and 4 of each half), and one multiplication moves them all into place without carries.
#pragma once

#include <cstdint>

#include "nybble/formats/minifloat.h"

namespace nybble::cuda {

constexpr uint32_t kPairBits = 0x81C081C0;
constexpr uint32_t kLeftoverBits = 0x001B001B;
constexpr uint32_t kLeftoverSpread = 1U << 3 | 1U << 8 | 1U << 14;

NYBBLE_HOST_DEVICE constexpr uint32_t rotate_right(uint32_t bits, int distance) {
  return bits >> distance | bits << (-distance & 31);
}

// The bits that a checkpoint byte (two codes) contributes to a word as its pair `index`.
NYBBLE_HOST_DEVICE constexpr uint32_t encode_pair(uint8_t byte, int index) {
  const uint32_t codes = (byte & 15U) | (byte >> 4U) << 16;
  const uint32_t signs = codes >> 3 & 0x00010001;
  if (index < 3) return rotate_right(signs << 15 | (codes & 0x00070007) << 6, -3 * index & 31);
  return (codes >> 2 & 0x00010001) | signs << 1 | (codes & 0x00030003) << 3;
}

// Pair `index` as two bf16 values, each 2^-126 times its code's value.
NYBBLE_HOST_DEVICE constexpr uint32_t decode_pair(uint32_t word, int index) {
  return (index < 3 ? rotate_right(word, 3 * index) : (word & kLeftoverBits) * kLeftoverSpread) & kPairBits;
}

// The same from a checkpoint byte.
NYBBLE_HOST_DEVICE constexpr uint32_t decode_stored_pair(uint8_t byte) {
  const uint32_t topmost = byte * (1U << 12 | 1U << 24);  // each code at the top of its half
  return (topmost & 0x80008000) | (topmost >> 6 & 0x01C001C0);
}

// decode_pair() as two fp16 values, each 2^-14 times its code's value: the magnitudes move up three bits.
NYBBLE_HOST_DEVICE constexpr uint32_t decode_fp16_pair(uint32_t word, int index) {
  return decode_pair(word, index) * (1U | 1U << 3) & 0x8E008E00;
}

// NVFP4 block scales are stored as bits 4 to 11 of the bf16 value scale · 2^119, whose other bits are
// constant. That is exact for every positive E4M3 value, subnormals too. A zero or negative scale goes into
// the codes. An expanded weight is then 2^-7 times its value, which the row factor undoes. As bits 7 to 14 of
// an fp16 value, the same byte is scale · 2^7, which gives the same expanded weight.
constexpr uint32_t kScaleHighBits = 0x70007000;
constexpr float kNvfp4Correction = 0x1p7F;

NYBBLE_HOST_DEVICE inline uint8_t encode_nvfp4_scale(uint8_t e4m3) {
  return static_cast<uint8_t>(BFloat16::encode(E4M3::decode(e4m3 & 0x7F) * 0x1p119F) >> 4);
}

NYBBLE_HOST_DEVICE constexpr uint8_t fold_scale_into_codes(uint8_t codes, uint8_t e4m3) {
  if ((e4m3 & 0x7F) == 0) return 0;
  return (e4m3 & 0x80) != 0 ? codes ^ 0x88 : codes;
}

}  // namespace nybble::cuda
