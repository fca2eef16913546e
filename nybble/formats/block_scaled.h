// The rules by which activations are quantised in blocks along a row, on host and device. Every step is one
// IEEE float32 operation, so all back ends give the same bytes. Weights are quantised once, and so can afford
// the search in fp4_block.h.
#pragma once

#include <cfloat>
#include <cstdint>
#include <string_view>

#include "nybble/core/matrix_view.h"
#include "nybble/formats/minifloat.h"

namespace nybble {

enum class BlockFormat : uint8_t {
  kNvfp4,  // E2M1 × an E4M3 scale per 16 columns / a float32 global scale
  kMxfp4,  // E2M1 × a UE8M0 scale per 32 columns
  kMxfp8,  // E4M3 × a UE8M0 scale per 32 columns
};

constexpr std::string_view name_of(BlockFormat format) {
  if (format == BlockFormat::kNvfp4) return "nvfp4";
  return format == BlockFormat::kMxfp4 ? "mxfp4" : "mxfp8";
}

NYBBLE_HOST_DEVICE constexpr int block_size(BlockFormat format) {
  return format == BlockFormat::kNvfp4 ? 16 : 32;
}

// Two E2M1 codes share a byte, the even column in the low nibble.
NYBBLE_HOST_DEVICE constexpr int64_t code_bytes(BlockFormat format, int64_t count) {
  return format == BlockFormat::kMxfp8 ? count : count / 2;
}

struct BlockScale {
  uint8_t code = 0;
  float multiplier = 0;  // turns a value into what its code should stand for; always finite
};

namespace detail {

// `global_scale` is vLLM's: about 6 · 448 over the tensor's largest magnitude. The order of operations is
// vLLM's too, because it decides which way near-ties fall.
NYBBLE_HOST_DEVICE inline BlockScale nvfp4_scale(float magnitude, float global_scale) {
  if (!(global_scale > 0)) return {};
  const float target = magnitude * (1 / E2M1::kMax);
  const uint8_t code = target == 0 ? 0 : E4M3::encode(global_scale * target);  // not ∞ · 0
  if (code == 0 || E4M3::is_nan(code)) return {code, 0};
  const float scale = E4M3::decode(code);
  const float step = scale * (1 / global_scale);
  if (step >= FLT_MIN && step <= FLT_MAX) return {code, 1 / step};
  // Only a block whose values are all below 2⁻¹²⁵ reaches the cap, and is then scaled too little.
  const float multiplier = global_scale / scale;
  return {code, multiplier < FLT_MAX ? multiplier : FLT_MAX};
}

// The least power of two under which nothing clips.
NYBBLE_HOST_DEVICE inline BlockScale mx_scale(float magnitude, float largest_code) {
  const uint8_t code = UE8M0::encode_ceiling(magnitude / largest_code);
  return {code, UE8M0::is_nan(code) ? 0 : UE8M0::decode(static_cast<uint8_t>(254 - code))};
}

}  // namespace detail

// For a block whose largest magnitude is `magnitude`. Only a NaN in the block gives a NaN scale.
NYBBLE_HOST_DEVICE inline BlockScale choose_scale(BlockFormat format, float magnitude, float global_scale) {
  if (format == BlockFormat::kNvfp4) return detail::nvfp4_scale(magnitude, global_scale);
  return detail::mx_scale(magnitude, format == BlockFormat::kMxfp4 ? E2M1::kMax : E4M3::kMax);
}

// What multiplies a block's decoded codes. It is finite unless `scale` is NaN.
NYBBLE_HOST_DEVICE inline float block_step(BlockFormat format, uint8_t scale, float global_scale) {
  if (format != BlockFormat::kNvfp4) return UE8M0::decode(scale);
  if (!(global_scale > 0)) return 0;
  const float step = E4M3::decode(scale) / global_scale;
  return step > FLT_MAX ? FLT_MAX : step;
}

// A code times its step can round up past the type that it came from. NaN stays NaN.
NYBBLE_HOST_DEVICE inline float saturate(float value, DType dtype) {
  const float narrow = dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F;
  const float largest = dtype == DType::kFloat32 ? FLT_MAX : narrow;
  value = value > largest ? largest : value;
  return value < -largest ? -largest : value;
}

// Block-scaled tensor cores read scales in tiles of 128 rows by 4 columns.
constexpr int kScaleTileRows = 128;
constexpr int kScaleTileColumns = 4;

// Where a scale is in that 128x4 layout. `columns` is a multiple of kScaleTileColumns.
NYBBLE_HOST_DEVICE constexpr int64_t swizzled_offset(int64_t row, int64_t column, int64_t columns) {
  const int64_t tile = row / kScaleTileRows * (columns / kScaleTileColumns) + column / kScaleTileColumns;
  return tile * kScaleTileRows * kScaleTileColumns + row % 32 * 16 + row / 32 % 4 * 4 + column % 4;
}

}  // namespace nybble
