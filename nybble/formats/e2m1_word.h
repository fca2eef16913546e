// E2M1::encode for eight values at once, in few enough instructions for a GPU to keep up with its memory.
#pragma once

#include <cmath>

#include "nybble/formats/minifloat.h"

// Targets from sm_100a and sm_120f on have the instruction. Plain ones, such as sm_121, lack it.
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#define NYBBLE_HAS_E2M1_INSTRUCTION
#endif

namespace nybble {

// Value i goes to nibble i. A NaN must have its sign bit clear, as any that a GPU's arithmetic makes does.
NYBBLE_HOST_DEVICE inline uint32_t encode_e2m1_word(const float (&values)[8]) {
  uint32_t word = 0;
#ifdef NYBBLE_HAS_E2M1_INSTRUCTION
  // The first source goes to the high nibble.
  asm("{ .reg .b8 byte<4>;\n"
      "cvt.rn.satfinite.e2m1x2.f32 byte0, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 byte1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 byte2, %6, %5;\n"
      "cvt.rn.satfinite.e2m1x2.f32 byte3, %8, %7;\n"
      "mov.b32 %0, {byte0, byte1, byte2, byte3}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "f"(values[4]), "f"(values[5]),
        "f"(values[6]), "f"(values[7]));
#else
  // The code for a magnitude m is the least of 2·m, m + 2, m / 2 + 4 and 7, rounded. Adding 2²³ makes the
  // adder round each, ties to even, and leaves it in the float's lowest bits.
  constexpr float kAnchor = 0x1p23F;
  for (int index = 7; index >= 0; --index) {
    const float magnitude = std::fabs(values[index]);
    const float code = std::fmin(std::fmin(magnitude * 2 + kAnchor, magnitude + (kAnchor + 2)),
                                 std::fmin(magnitude * 0.5F + (kAnchor + 4), kAnchor + 7));
    word = word << 1 | bit_cast<uint32_t>(values[index]) >> 31;
    word = word * 8 + bit_cast<uint32_t>(code);
  }
  word -= 0x11111111U * bit_cast<uint32_t>(kAnchor);
#endif
  return word;
}

}  // namespace nybble
