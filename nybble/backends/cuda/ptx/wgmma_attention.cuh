// The two warpgroup products of attention, in bf16. Only code built for sm_90a may call these.
#pragma once

#include "nybble/backends/cuda/ptx/wgmma.cuh"

namespace nybble::cuda::ptx {

// The same rows as for input_descriptor(), read transposed: 16 of them are a step, and each `part_bytes`
// further on they continue with another 64 columns.
__device__ inline uint64_t transposed_descriptor(SharedAddress rows, int part_bytes) {
  return input_descriptor(rows) | static_cast<uint64_t>(part_bytes / 16) << 16;
}

// A barrier for the four warps of each of a block's first three warpgroups.
__device__ inline void sync_warpgroup() {
  if (warp_index() < 4) {
    asm volatile("bar.sync 1, 128;" ::: "memory");
  } else if (warp_index() < 8) {
    asm volatile("bar.sync 2, 128;" ::: "memory");
  } else {
    asm volatile("bar.sync 3, 128;" ::: "memory");
  }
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

// With operand A in shared memory too, described as input_descriptor() describes B.
template <bool kClears>
__device__ inline void add_scores(float (&sums)[8][4], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NYBBLE_NAMES_64
               "}, %32, %33, %34, 1, 1, 0, 0;"
               : NYBBLE_SUMS_64
               : "l"(a), "l"(b), "n"(kClears ? 0 : 1));
}

__device__ inline void add_transposed(float (&sums)[8][4], const uint4& a, uint64_t b) {
  NYBBLE_PRODUCT(64, "k16.f32.bf16.bf16", "{%32,%33,%34,%35}, %36", "1, 1, 1, 1");
}

__device__ inline void add_transposed(float (&sums)[16][4], const uint4& a, uint64_t b) {
  NYBBLE_PRODUCT(128, "k16.f32.bf16.bf16", "{%64,%65,%66,%67}, %68", "1, 1, 1, 1");
}

}  // namespace nybble::cuda::ptx
