// How a layer quantises its activations to E4M3, on host and device.
//
// The layer's input has one scale for each token. In an MoE layer, the activation's result, in float32, has
// one scale for each kFp8BlockColumns columns of a token. A value is stored as E4M3(value · (1 / scale)), in
// float32.
#pragma once

#include "nybble/formats/minifloat.h"

namespace nybble {

constexpr int kFp8BlockColumns = 128;
constexpr int kFp8ColumnMultiple = 32;  // of any input: one step of the tensor cores

// The greatest magnitude becomes 256, so it is exact, and its neighbours get E4M3's finest relative steps.
// Kernels multiply their sums by the ratio of two scales, so scales stay within 2^±40. Past that the scale is
// infinite, and the token's result NaN.
NYBBLE_HOST_DEVICE inline float fp8_activation_scale(float greatest) {
  const float scale = greatest * 0x1p-8F;
  if (scale > 0x1p40F) return bit_cast<float>(detail::kFloatInfinity);
  return scale < 0x1p-40F ? 0x1p-40F : scale;
}

}  // namespace nybble
