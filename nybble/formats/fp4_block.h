// Quantises and dequantises one NVFP4 or MXFP4 block, on host and device. `values` are finite and number
// kSize; `codes` are kSize / 2 bytes, the even element in the low nibble.
#pragma once

#include <cmath>
#include <cstdint>

#include "nybble/formats/minifloat.h"
#include "nybble/formats/weight_format.h"

namespace nybble {

// Compares bits, which a compiler vectorises, and which ranks infinity and NaN above every number.
NYBBLE_HOST_DEVICE inline float largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t index = 0; index < count; ++index) {
    const auto magnitude = static_cast<int32_t>(bit_cast<uint32_t>(values[index]) & detail::kFloatMagnitude);
    largest = magnitude > largest ? magnitude : largest;
  }
  return bit_cast<float>(largest);
}

namespace detail {

// max(value, 0). GCC turns a comparison with a constant into a branch, and then cannot vectorise the loop.
NYBBLE_HOST_DEVICE inline int32_t positive_part(int32_t value) { return value & ~(value >> 31); }

// The E2M1 value nearest to a magnitude.
NYBBLE_HOST_DEVICE inline float nearest_e2m1(float magnitude) {
  constexpr int32_t kSix = 0x40C00000;
  constexpr int32_t kOne = 0x3F800000;
  const int32_t clipped = kSix - positive_part(kSix - bit_cast<int32_t>(magnitude));
  const int32_t binade = kOne + (positive_part(clipped - kOne) & static_cast<int32_t>(kFloatInfinity));
  const auto anchor = bit_cast<float>(binade + (22 << 23));  // its last place is E2M1's step in that binade
  return bit_cast<float>(clipped) + anchor - anchor;
}

// The index of the scale under which values · unit round with the least squared error; the first of equals.
// The inner loop is over scales, so that it vectorises without reordering any sum.
template <int kSize, int kCount>
NYBBLE_HOST_DEVICE int least_error_scale(const float* values, float unit, const float (&scales)[kCount]) {
  float inverses[kCount];
  float errors[kCount] = {};
  for (int scale = 0; scale < kCount; ++scale) inverses[scale] = 1 / scales[scale];
  for (int index = 0; index < kSize; ++index) {
    const float magnitude = std::fabs(values[index]) * unit;
#ifndef __CUDACC__
#pragma GCC unroll 1  // unrolled first, it would stay scalar
#endif
    for (int scale = 0; scale < kCount; ++scale) {
      const float error = nearest_e2m1(magnitude * inverses[scale]) * scales[scale] - magnitude;
      errors[scale] += error * error;
    }
  }
  int best = 0;
  float least = errors[0];
  for (int scale = 1; scale < kCount; ++scale) {
    best = errors[scale] < least ? scale : best;
    least = errors[scale] < least ? errors[scale] : least;
  }
  return best;
}

template <int kSize>
NYBBLE_HOST_DEVICE void encode_block(const float* values, float scale, uint8_t* codes) {
  const float divisor = scale == 0 ? bit_cast<float>(kFloatInfinity) : scale;  // not 0 / 0
  uint32_t wide[kSize];
  for (int index = 0; index < kSize; ++index) {
    const float quotient = values[index] / divisor;
    const auto nearest = bit_cast<int32_t>(nearest_e2m1(std::fabs(quotient)));
    // From 1 up, a code is the float's exponent and first mantissa bit, less a bias.
    const int32_t normal = (nearest >> 22) - 252;
    const int32_t subnormal = nearest >> 29 & 1;  // that bit is set in 0.5 and not in 0
    wide[index] = (bit_cast<uint32_t>(quotient) >> 31 << 3) | (subnormal + positive_part(normal - subnormal));
  }
  for (int pair = 0; pair < kSize / 2; ++pair) {
    codes[pair] = static_cast<uint8_t>(wide[2 * pair] | wide[2 * pair + 1] << 4);
  }
}

template <int kSize>
NYBBLE_HOST_DEVICE void decode_block(const uint8_t* codes, float scale, float global_scale, float* values) {
  constexpr float kValues[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  for (int pair = 0; pair < kSize / 2; ++pair) {
    values[2 * pair] = kValues[codes[pair] & 15] * scale * global_scale;
    values[2 * pair + 1] = kValues[codes[pair] >> 4] * scale * global_scale;
  }
}

}  // namespace detail

// value ≈ E2M1 code × E4M3 block scale × float32 global scale.
struct Nvfp4Block {
  static constexpr int kSize = block_size(WeightFormat::kNvfp4);

  // Maps a tensor's largest magnitude to the largest code and block scale. The result is a normal number,
  // and small enough that nothing dequantises to infinity.
  NYBBLE_HOST_DEVICE static float global_scale(float tensor_magnitude) {
    constexpr float kRange = E2M1::kMax * E4M3::kMax;
    return std::fmin(std::fmax(tensor_magnitude / kRange, 0x1p-126F), 0x1.FFFFp127F / kRange);
  }

  // The usual rule, which maps the block's largest magnitude to about 6.
  NYBBLE_HOST_DEVICE static uint8_t nearest_scale(const float* values, float global_scale) {
    return E4M3::encode(largest_magnitude(values, kSize) / (E2M1::kMax * global_scale));
  }

  // The best of the usual scale and its neighbours. They reach to where the largest magnitude maps to 4,
  // which suits a block with values in the wide gap between 4 and 6.
  NYBBLE_HOST_DEVICE static uint8_t least_error_scale(const float* values, float global_scale) {
    constexpr int kCount = 8;
    constexpr int kSteps[kCount] = {0, -1, 1, 2, 3, 4, 5, 6};
    const int nearest = nearest_scale(values, global_scale);
    uint8_t candidates[kCount];
    float scales[kCount];
    for (int index = 0; index < kCount; ++index) {
      const int code = nearest + kSteps[index];
      candidates[index] = static_cast<uint8_t>(code < 1 ? 1 : (code > 0x7E ? 0x7E : code));
      scales[index] = E4M3::decode(candidates[index]);
    }
    return candidates[detail::least_error_scale<kSize>(values, 1 / global_scale, scales)];
  }

  NYBBLE_HOST_DEVICE static void quantize(const float* values, uint8_t scale, float global_scale,
                                          uint8_t* codes) {
    detail::encode_block<kSize>(values, E4M3::decode(scale) * global_scale, codes);
  }

  NYBBLE_HOST_DEVICE static void dequantize(const uint8_t* codes, uint8_t scale, float global_scale,
                                            float* values) {
    detail::decode_block<kSize>(codes, E4M3::decode(scale), global_scale, values);
  }
};

// value ≈ E2M1 code × UE8M0 block scale.
struct Mxfp4Block {
  static constexpr int kSize = block_size(WeightFormat::kMxfp4);

  // No scale has less error than the better of two: the least that does not clip, and the one below it.
  // Larger ones only lose codes, and smaller ones clip away more than the rest of the block can gain.
  NYBBLE_HOST_DEVICE static uint8_t least_error_scale(const float* values) {
    constexpr uint8_t kLargestFinite = 252;  // under which the code for 6 is still a finite float
    const uint8_t ceiling = UE8M0::encode_ceiling(largest_magnitude(values, kSize) / E2M1::kMax);
    if (ceiling == 0) return 0;
    if (ceiling > kLargestFinite) return kLargestFinite;
    const float scales[] = {1, 0.5F};
    const int below = detail::least_error_scale<kSize>(values, 1 / UE8M0::decode(ceiling), scales);
    return static_cast<uint8_t>(ceiling - below);
  }

  NYBBLE_HOST_DEVICE static void quantize(const float* values, uint8_t scale, uint8_t* codes) {
    detail::encode_block<kSize>(values, UE8M0::decode(scale), codes);
  }

  NYBBLE_HOST_DEVICE static void dequantize(const uint8_t* codes, uint8_t scale, float* values) {
    detail::decode_block<kSize>(codes, UE8M0::decode(scale), 1, values);
  }
};

}  // namespace nybble
