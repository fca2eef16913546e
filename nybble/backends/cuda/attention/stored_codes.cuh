// Expands the KV cache's codes and block scales to pairs of bf16 values, exactly. A code's bits are dropped
// onto bf16's sign, low exponent bits and high mantissa bits, and one multiplication then corrects the
// exponent's bias. So every byte gives a finite value, even one that means NaN.
//
// `across(word, index)` pairs code `index` of each half of a word, which suits what ldmatrix returns.
// `in_order(codes)` pairs up eight neighbours.
#pragma once

#include "nybble/backends/cuda/warp.cuh"
#include "nybble/backends/cuda/weights/lookup_word.h"
#include "nybble/formats/kv_format.h"

namespace nybble::cuda {

// 2^exponent, twice.
__device__ constexpr uint32_t power_pair(int exponent) { return (127U + exponent) * 0x00800080; }

__device__ inline uint32_t multiply_pairs(uint32_t one, uint32_t other) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(one), bit_cast<__nv_bfloat162>(other)));
}

__device__ inline uint4 scale_pairs(uint4 pairs, uint32_t factors) {
  return {multiply_pairs(pairs.x, factors), multiply_pairs(pairs.y, factors),
          multiply_pairs(pairs.z, factors), multiply_pairs(pairs.w, factors)};
}

struct Bf16CacheCodes {
  static constexpr int kBits = 16;
  static constexpr int kBlock = 0;

  __device__ explicit Bf16CacheCodes(KvFormat) {}
  __device__ static uint32_t across(uint32_t word, int) { return word; }
};

// E4M3 and E5M2 differ only in constants, so they share their machine code.
class Fp8CacheCodes {
 public:
  static constexpr int kBits = 8;
  static constexpr int kBlock = 0;
  using Eight = uint2;

  __device__ explicit Fp8CacheCodes(KvFormat format)
      : shift_(format == KvFormat::kFp8E5m2 ? 1 << 5 : 1 << 4),
        mask_(format == KvFormat::kFp8E5m2 ? 0x8FE08FE0 : 0x87F087F0),
        rebias_(format == KvFormat::kFp8E5m2 ? power_pair(112) : power_pair(120)) {}

  __device__ uint32_t across(uint32_t word, int index) const { return pair(word, index, 2 + index); }
  __device__ uint4 in_order(Eight codes) const {
    return {pair(codes.x, 0, 1), pair(codes.x, 2, 3), pair(codes.y, 0, 1), pair(codes.y, 2, 3)};
  }

 private:
  // Each code fills 16 bits with its sign above it, so one shift moves both into place.
  __device__ uint32_t pair(uint32_t word, int low_byte, int high_byte) const {
    const uint32_t widened = select_bytes(word, 0, 0x8080 + 0x11 * low_byte + 0x1100 * high_byte);
    return multiply_pairs(widened * shift_ & mask_, rebias_);
  }

  uint32_t shift_;  // as a factor, because the multiplier is idler than the shifter
  uint32_t mask_;
  uint32_t rebias_;
};

struct Mxfp8CacheCodes : Fp8CacheCodes {
  static constexpr int kBlock = block_size(KvFormat::kMxfp8);

  __device__ explicit Mxfp8CacheCodes(KvFormat) : Fp8CacheCodes(KvFormat::kMxfp8) {}
};

struct Fp4CacheCodes {
  static constexpr int kBits = 4;
  static constexpr int kBlock = block_size(KvFormat::kNvfp4);
  using Eight = uint32_t;

  __device__ explicit Fp4CacheCodes(KvFormat) {}

  // The multiplication leaves two copies of each code: one for its magnitude, and one for its sign. Other
  // `factors` also scale the pair.
  __device__ static uint32_t across(uint32_t word, int index, uint32_t factors = power_pair(126)) {
    const int place = index % 2 * 4;
    const uint32_t codes = word >> index / 2 * 8 & 0x000F000FU << place;
    return multiply_pairs(codes * ((1U << 6 | 1U << 12) >> place) & kPairBits, factors);
  }

  __device__ static uint4 in_order(Eight codes) {
    const auto pair = [&](int index) { return decode_stored_pair(static_cast<uint8_t>(codes >> 8 * index)); };
    return scale_pairs({pair(0), pair(1), pair(2), pair(3)}, power_pair(126));
  }
};

// Two block scales. UE8M0's least, 2^-127, is taken as 0, and its NaN as the greatest number.
__device__ inline uint32_t expand_scales(KvFormat format, uint32_t low, uint32_t high) {
  const uint32_t bytes = min(low, 254U) + (min(high, 254U) << 16);
  return format == KvFormat::kNvfp4 ? multiply_pairs(bytes << 4, power_pair(120)) : bytes << 7;
}

}  // namespace nybble::cuda
