// Weights made from a seed instead of read from a file. Host and device produce the same bytes, so a
// benchmark can fill a GPU quickly and still check its results against the reference.
#pragma once

#include <cstdint>

#include "nybble/core/random.h"
#include "nybble/formats/minifloat.h"
#include "nybble/formats/weight_format.h"

namespace nybble {

struct WeightRecipe {
  uint64_t seed = 0;
  float deviation = 1;  // roughly the root mean square of the weights; their mean is zero
};

namespace detail {
constexpr float kE2M1Deviation = 2.926F;  // of uniformly random codes
}

// Bytes [8 * index, 8 * index + 8) of the row-major values of an FP4 or bf16 matrix.
NYBBLE_HOST_DEVICE inline uint64_t generated_values(WeightRecipe recipe, WeightFormat format, int64_t index) {
  const uint64_t bits = random_bits(recipe.seed, index);
  if (is_fp4(format)) return bits;
  uint64_t values = 0;
  for (int shift = 0; shift < 64; shift += 16) {
    const float uniform = static_cast<float>(bits >> shift & 0xFFFF) - 32767.5F;
    constexpr float kUniformDeviation = 18918.6F;
    values |= uint64_t{BFloat16::encode(uniform * (recipe.deviation / kUniformDeviation))} << shift;
  }
  return values;
}

// Generated MXFP4 scales are this byte and the one below it.
NYBBLE_HOST_DEVICE inline uint8_t generated_top_exponent(WeightRecipe recipe) {
  return UE8M0::encode_ceiling(recipe.deviation / detail::kE2M1Deviation);
}

// Byte `index` of the row-major block scales of an FP4 matrix.
NYBBLE_HOST_DEVICE inline uint8_t generated_scale(WeightRecipe recipe, WeightFormat format, int64_t index) {
  const uint64_t bits = random_bits(~recipe.seed, index);
  if (format == WeightFormat::kNvfp4) return static_cast<uint8_t>(0x68 + (bits & 15));  // 64 to 240
  return static_cast<uint8_t>(generated_top_exponent(recipe) - (bits & 1));
}

inline float generated_global_scale(WeightRecipe recipe, WeightFormat format) {
  constexpr float kBlockScaleDeviation = 148.3F;
  if (format != WeightFormat::kNvfp4) return 1;
  return recipe.deviation / (detail::kE2M1Deviation * kBlockScaleDeviation);
}

}  // namespace nybble
