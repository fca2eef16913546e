// The small floating-point codes, on host and device. Encoders round to nearest, ties to the even code, and
// saturate, as the hardware's `cvt.rn.satfinite` does.
#pragma once

#include <cstdint>

#include "nybble/core/portable.h"

namespace nybble {
namespace detail {

constexpr uint32_t kFloatInfinity = 0x7F800000;
constexpr uint32_t kFloatNan = 0x7FC00000;
constexpr uint32_t kFloatMagnitude = 0x7FFFFFFF;

NYBBLE_HOST_DEVICE inline float power_of_two(int exponent) {
  return bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

NYBBLE_HOST_DEVICE inline bool is_nan(float value) {
  return (bit_cast<uint32_t>(value) & kFloatMagnitude) > kFloatInfinity;
}

// The finite values of a sign-magnitude format with subnormals.
template <int kExponentBits, int kMantissaBits, uint32_t kLargestCode>
struct FiniteCodes {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kSignShift = kExponentBits + kMantissaBits;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissaBits;

  NYBBLE_HOST_DEVICE static float decode(uint32_t code) {
    const uint32_t magnitude = code & ((1U << kSignShift) - 1);
    const float value = magnitude >> kMantissaBits == 0
                            ? static_cast<float>(magnitude) * power_of_two(1 - kBias - kMantissaBits)
                            : bit_cast<float>((magnitude + kRebias) << kDroppedBits);
    return (code >> kSignShift & 1) != 0 ? -value : value;
  }

  NYBBLE_HOST_DEVICE static uint32_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & kFloatMagnitude;
    // Adding a float whose last place is the format's least step makes the adder do the rounding.
    const float anchor = power_of_two(24 - kBias - kMantissaBits);
    const uint32_t subnormal =
        bit_cast<uint32_t>(bit_cast<float>(magnitude) + anchor) - bit_cast<uint32_t>(anchor);
    const uint32_t half = (1U << (kDroppedBits - 1)) - 1 + (magnitude >> kDroppedBits & 1);
    const uint32_t normal = ((magnitude + half) >> kDroppedBits) - kRebias;
    const uint32_t code = magnitude < (128U - kBias) << 23 ? subnormal : normal;
    return (bits >> 31) << kSignShift | (code < kLargestCode ? code : kLargestCode);
  }
};

}  // namespace detail

// 0, 0.5, 1, 1.5, 2, 3, 4, 6, with the sign in bit 3. NaN encodes as +6.
struct E2M1 {
  static constexpr float kMax = 6;
  using Codes = detail::FiniteCodes<2, 1, 7>;

  NYBBLE_HOST_DEVICE static float decode(uint8_t code) { return Codes::decode(code); }
  NYBBLE_HOST_DEVICE static uint8_t encode(float value) {
    return static_cast<uint8_t>(detail::is_nan(value) ? 7 : Codes::encode(value));
  }
};

// The "fn" variant: no infinity; 0x7F and 0xFF are NaN.
struct E4M3 {
  static constexpr float kMax = 448;
  using Codes = detail::FiniteCodes<4, 3, 0x7E>;

  NYBBLE_HOST_DEVICE static bool is_nan(uint8_t code) { return (code & 0x7F) == 0x7F; }
  NYBBLE_HOST_DEVICE static float decode(uint8_t code) {
    return is_nan(code) ? bit_cast<float>(detail::kFloatNan) : Codes::decode(code);
  }
  NYBBLE_HOST_DEVICE static uint8_t encode(float value) {
    return static_cast<uint8_t>(detail::is_nan(value) ? 0x7F : Codes::encode(value));
  }
};

// Has infinities, though the encoder saturates instead of producing them.
struct E5M2 {
  static constexpr float kMax = 57344;
  using Codes = detail::FiniteCodes<5, 2, 0x7B>;

  NYBBLE_HOST_DEVICE static float decode(uint8_t code) {
    if ((code & 0x7F) < 0x7C) return Codes::decode(code);
    return bit_cast<float>((code & 0x80U) << 24 | detail::kFloatInfinity | (code & 3U) << 21);
  }
  NYBBLE_HOST_DEVICE static uint8_t encode(float value) {
    return static_cast<uint8_t>(detail::is_nan(value) ? 0x7F : Codes::encode(value));
  }
};

// 2^(code - 127). There is no zero, and 255 is NaN.
struct UE8M0 {
  NYBBLE_HOST_DEVICE static bool is_nan(uint8_t code) { return code == 255; }
  NYBBLE_HOST_DEVICE static float decode(uint8_t code) {
    if (is_nan(code)) return bit_cast<float>(detail::kFloatNan);
    return code == 0 ? 0x1p-127F : detail::power_of_two(code - 127);
  }
  // The least power of two that is not below |value|, so that a block scaled by it never clips.
  NYBBLE_HOST_DEVICE static uint8_t encode_ceiling(float value) {
    if (detail::is_nan(value)) return 255;
    const uint32_t magnitude = bit_cast<uint32_t>(value) & detail::kFloatMagnitude;
    if (magnitude <= bit_cast<uint32_t>(0x1p-127F)) return 0;
    const uint32_t code = (magnitude + 0x7FFFFF) >> 23;
    return static_cast<uint8_t>(code < 254 ? code : 254);
  }
};

struct BFloat16 {
  NYBBLE_HOST_DEVICE static float decode(uint16_t code) {
    return bit_cast<float>(static_cast<uint32_t>(code) << 16);
  }
  // Overflows to infinity, unlike the narrower codes.
  NYBBLE_HOST_DEVICE static uint16_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    return static_cast<uint16_t>(detail::is_nan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
};

struct Float16 {
  NYBBLE_HOST_DEVICE static float decode(uint16_t code) {
    if ((code & 0x7FFF) < 0x7C00) return detail::FiniteCodes<5, 10, 0x7BFF>::decode(code);
    return bit_cast<float>((code & 0x8000U) << 16 | detail::kFloatInfinity | (code & 0x3FFU) << 13);
  }
  // Overflows to infinity, as BFloat16 does.
  NYBBLE_HOST_DEVICE static uint16_t encode(float value) {
    return static_cast<uint16_t>(detail::is_nan(value) ? 0x7FFF
                                                       : detail::FiniteCodes<5, 10, 0x7C00>::encode(value));
  }
};

}  // namespace nybble
