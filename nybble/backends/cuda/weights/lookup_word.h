// Eight E2M1 codes in one word, arranged so that a byte permutation looks them up as FP8 values.
//
// Pair i has its magnitudes in the low three bits of nibbles i and 4 + i, where a permutation takes its
// selectors, and its signs in bits 7 and 3 of byte i, where FP8 values want them.
#pragma once

#include <cstdint>

#include "nybble/backends/cuda/weights/code_word.h"
#include "nybble/ops/packed_weight.h"

namespace nybble::cuda {

// Byte i of the result is byte `selectors` nibble i, from 0 to 7, of the eight in `low` and `high`.
// On a GPU, adding 8 to a selector gives eight copies of that byte's sign.
NYBBLE_HOST_DEVICE inline uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes = 0;
#ifdef __CUDA_ARCH__  // __byte_perm would mask the selectors again
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
#else
  const uint64_t table = uint64_t{high} << 32 | low;
  for (int index = 0; index < 4; ++index) {
    bytes |= static_cast<uint32_t>(table >> 8 * (selectors >> 4 * index & 7) & 0xFF) << 8 * index;
  }
#endif
  return bytes;
}

// The bits that a checkpoint byte (two codes) contributes to a word as its pair `index`.
NYBBLE_HOST_DEVICE constexpr uint32_t encode_lookup_pair(uint8_t byte, int index) {
  const uint32_t magnitudes = (byte & 7U) | (byte >> 4U & 7U) << 16;
  const uint32_t signs = (byte & 8U) << 4 | (byte >> 4U & 8U);
  return magnitudes << 4 * index | signs << 8 * index;
}

// As decode_pair() of code_word.h, for the kernels that take few tokens and stay in bf16.
NYBBLE_HOST_DEVICE inline uint32_t decode_lookup_pair(uint32_t word, int index) {
  const uint32_t signs = select_bytes(word, word << 4, (4 + index) << 12 | index << 4);
  return (rotate_right(word, (4 * index - 6) & 31) & 0x01C001C0) | (signs & 0x80008000);
}

// Weights become E5M2, whose range holds a code times any of 27 block scales exactly. The tensor's greatest
// scale becomes 2^13.
constexpr int kFp8GreatestExponent = 13;

// Within each run of 32, FP8 products take columns in the order that the words give them: lane t's elements
// 4·t + i and 16 + 4·t + i are the two codes of its pair i. Activations are stored in that order too.
NYBBLE_HOST_DEVICE constexpr int fp8_place(int column) {
  return column / 32 * 32 + column % 2 * 16 + column % 8 / 2 * 4 + column % 32 / 8;
}

struct Fp8Codes {
  uint32_t first;  // of each pair
  uint32_t second;
};

// `steps` is the block's UE8M0 byte, less the tensor's greatest, plus kWidestFp8Span. It is not negative,
// unless the block is zero.
NYBBLE_HOST_DEVICE inline Fp8Codes decode_lookup_word(uint32_t word, uint32_t steps) {
  // The eight magnitudes at the least scale. Each step up adds 1 to their exponent fields, except for zero.
  constexpr uint32_t kLowTable = 0x0A080400;
  constexpr uint32_t kHighTable = 0x12100E0C;
  constexpr uint32_t kLowStep = 0x04040400;
  constexpr uint32_t kHighStep = 0x04040404;
  const uint32_t low = steps * kLowStep + kLowTable;
  const uint32_t high = steps * kHighStep + kHighTable;
  const uint32_t magnitudes = word & 0x77777777;
  return {select_bytes(low, high, magnitudes) | (word & 0x80808080),
          select_bytes(low, high, magnitudes >> 16) | (word << 4 & 0x80808080)};
}

}  // namespace nybble::cuda
