// Counter-based random numbers: a value depends only on its seed and index, so every back end and every
// thread count draws the same ones.
#pragma once

#include <cstdint>

#include "nybble/core/portable.h"

namespace nybble {

// The SplitMix64 finaliser.
NYBBLE_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

NYBBLE_HOST_DEVICE constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
  return mix_bits(mix_bits(seed) + (index + 1) * 0x9E3779B97F4A7C15ULL);
}

// Uniform in (0, 1), never either end.
NYBBLE_HOST_DEVICE constexpr float random_unit(uint64_t seed, uint64_t index) {
  return (static_cast<float>(random_bits(seed, index) >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace nybble
