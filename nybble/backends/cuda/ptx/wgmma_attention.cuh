// The two warpgroup products of attention, in bf16. Only code built for sm_90a may call these.
#pragma once

#include "nybble/backends/cuda/ptx/wgmma.cuh"

namespace nybble::cuda::ptx {

// The same rows as for input_descriptor(), read transposed: 16 of them are a step, and each `part_bytes`
// further on they continue with another 64 columns.
__device__ inline uint64_t transposed_descriptor(SharedAddress rows, int part_bytes) {
  return input_descriptor(rows) | static_cast<uint64_t>(part_bytes / 16) << 16;
}

// As pin(), for sums of any size.
template <int kGroups>
__device__ inline void pin_all(float (&sums)[kGroups][4]) {
#pragma unroll
  for (int index = 0; index < 4 * kGroups; ++index)
    asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
}

template <bool kClears>
__device__ inline void add_scores(float (&sums)[8][4], const uint4& a, uint64_t b) {
  if constexpr (kClears) {
    NYBBLE_PRODUCT(64, "k16.f32.bf16.bf16", "{%32,%33,%34,%35}, %36", "0, 1, 1, 0");
  } else {
    NYBBLE_PRODUCT(64, "k16.f32.bf16.bf16", "{%32,%33,%34,%35}, %36", "1, 1, 1, 0");
  }
}

__device__ inline void add_transposed(float (&sums)[8][4], const uint4& a, uint64_t b) {
  NYBBLE_PRODUCT(64, "k16.f32.bf16.bf16", "{%32,%33,%34,%35}, %36", "1, 1, 1, 1");
}

__device__ inline void add_transposed(float (&sums)[16][4], const uint4& a, uint64_t b) {
  NYBBLE_PRODUCT(128, "k16.f32.bf16.bf16", "{%64,%65,%66,%67}, %68", "1, 1, 1, 1");
}

}  // namespace nybble::cuda::ptx
