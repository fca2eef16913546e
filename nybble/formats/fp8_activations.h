// How an MoE layer quantises its activations to E4M3, on host and device.
//
// The layer's input has one scale for each token. The gated activation's result is first rounded to bf16, and
// has one scale for each kFp8BlockColumns columns of a token. A value is stored as E4M3(value / scale).
#pragma once

#include "nybble/formats/minifloat.h"

namespace nybble {

constexpr int kFp8BlockColumns = 128;

// The least power of two by which `greatest`, a magnitude, fits E4M3. Kernels multiply their sums by the ratio
// of two scales, so scales stay within 2^±40. Past that the scale is infinite, and the token's result NaN.
NYBBLE_HOST_DEVICE inline float fp8_activation_scale(float greatest) {
  constexpr int kWidestExponent = 40;
  constexpr uint32_t kRoundsUpAbove448 = 0x1FFFFF;  // 448 is 1.75 · 2^8
  const int exponent = static_cast<int>((bit_cast<uint32_t>(greatest) + kRoundsUpAbove448) >> 23) - 127 - 8;
  if (exponent > kWidestExponent) return bit_cast<float>(detail::kFloatInfinity);
  return detail::power_of_two(exponent < -kWidestExponent ? -kWidestExponent : exponent);
}

}  // namespace nybble
