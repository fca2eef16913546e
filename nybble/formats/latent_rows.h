// How DeepSeek-V4's cache stores its two kinds of row. With KvFormat::kFp8E4m3 each is rounded as the model
// was trained. With kBFloat16 and kFloat32 it is just its values. A row takes a multiple of 16 bytes.
//
// A rounded row that holds NaN or infinity has kKvNanMark in every byte, and so NaN for its scales.
#pragma once

#include <span>

#include "nybble/formats/kv_format.h"

namespace nybble {

// A key that is also the value. Rounded, it is E4M3 codes, then the rotated elements in bf16, and then a
// UE8M0 scale for each block of codes.
struct LatentRow {
  static constexpr int kBlock = 64;

  KvFormat format;
  int dimension;
  int rotated;  // the last elements

  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int codes() const { return dimension - rotated; }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int scales_offset() const { return codes() + 2 * rotated; }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int bytes() const {
    return round_up(
        is_quantized(format) ? scales_offset() + codes() / kBlock : dimension * code_bits(format) / 8, 16);
  }

  // For a block whose largest bounded magnitude is `magnitude`.
  NYBBLE_HOST_DEVICE static uint8_t encode_scale(float magnitude) {
    constexpr float kLeastMagnitude = 1e-4F;
    return UE8M0::encode_ceiling((magnitude > kLeastMagnitude ? magnitude : kLeastMagnitude) / E4M3::kMax);
  }

  // On the host.
  void encode(std::span<const float> values, uint8_t* row) const;
  void decode(uint8_t* row, std::span<float> values) const;
};

// A key of the indexer; its queries are rounded alike. Rounded, it is E2M1 codes, the even element in the low
// nibble, and then a UE8M0 scale for each block.
struct IndexRow {
  static constexpr int kBlock = 32;

  KvFormat format;
  int dimension;

  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int scales_offset() const { return dimension / 2; }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int bytes() const {
    return round_up(
        is_quantized(format) ? scales_offset() + dimension / kBlock : dimension * code_bits(format) / 8, 16);
  }

  // The scale is a normal number, and so is any code but 0.5 under it.
  NYBBLE_HOST_DEVICE static uint8_t encode_scale(float magnitude) {
    const uint8_t scale = UE8M0::encode_ceiling(magnitude / E2M1::kMax);
    return scale > 0 ? scale : 1;
  }

  // On the host.
  void encode(std::span<const float> values, uint8_t* row) const;
  void decode(uint8_t* row, std::span<float> values) const;
};

}  // namespace nybble
