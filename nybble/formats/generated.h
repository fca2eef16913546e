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
constexpr float kE4M3Deviation = 13.51F;  // of generated_fp8_values()
}  // namespace detail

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

// The same for an FP8 matrix. The magnitudes are from 2 to 30, so none is NaN.
NYBBLE_HOST_DEVICE inline uint64_t generated_fp8_values(WeightRecipe recipe, int64_t index) {
  return (random_bits(recipe.seed, index) & 0x9F9F9F9F9F9F9F9F) | 0x4040404040404040;
}

// Scale `index` of an FP8 matrix's row-major grid of 128 x 128 blocks.
NYBBLE_HOST_DEVICE inline float generated_fp8_scale(WeightRecipe recipe, int64_t index) {
  return (0.75F + random_unit(~recipe.seed, index) / 2) * recipe.deviation / detail::kE4M3Deviation;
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

// NVFP4 activations under it reach 84, and keep normal block scales down to 0.003.
constexpr float kGeneratedInputScale = 0x1p-5F;

inline float generated_global_scale(WeightRecipe recipe, WeightFormat format) {
  constexpr float kBlockScaleDeviation = 148.3F;
  if (format != WeightFormat::kNvfp4) return 1;
  return recipe.deviation / (detail::kE2M1Deviation * kBlockScaleDeviation);
}

}  // namespace nybble
