// Warp-wide tensor-core products and the shared-memory loads that feed them.
//
// In an m16n8k16 product, lane 4·g + t holds pairs of neighbouring elements:
//   A (16×16): [0] row g, k 2t   [1] row g+8, k 2t   [2] row g, k 2t+8   [3] row g+8, k 2t+8
//   B (16×8):  [0] column g, k 2t                    [1] column g, k 2t+8
//   C (16×8):  [0], [1] row g, columns 2t, 2t+1      [2], [3] row g+8, the same columns
#pragma once

#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda::ptx {

// The same product in ordinary arithmetic, for Turing, whose tensor cores lack bf16 and this shape. Going
// through fp16 would be faster, but would lose bf16's range. It is a call, because kernels unroll dozens of
// products.
template <class Element>
__device__ __noinline__ float4 mma_without_tensor_cores(float4 sums, uint4 a, uint2 b) {
  const int row_lanes = lane_index() / 4 * 4;
  const int column_lanes = lane_index() % 4 * 8;
  const auto four_of = [](int lane, uint32_t first_pair, uint32_t second_pair) {
    return unpack<Element>(__shfl_sync(kAllLanes, first_pair, lane),
                           __shfl_sync(kAllLanes, second_pair, lane));
  };
  const auto add_dot = [](float& sum, float4 row, float4 column) {
    sum = fmaf(row.w, column.w, fmaf(row.z, column.z, fmaf(row.y, column.y, fmaf(row.x, column.x, sum))));
  };
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
    const float4 low = four_of(row_lanes + t, a.x, a.z);
    const float4 high = four_of(row_lanes + t, a.y, a.w);
    const float4 even = four_of(column_lanes + t, b.x, b.y);
    const float4 odd = four_of(column_lanes + 4 + t, b.x, b.y);
    add_dot(sums.x, low, even);
    add_dot(sums.y, low, odd);
    add_dot(sums.z, high, even);
    add_dot(sums.w, high, odd);
  }
  return sums;
}

__device__ inline float4 as_vector(const float (&sums)[4]) { return {sums[0], sums[1], sums[2], sums[3]}; }

__device__ inline void assign(float (&sums)[4], float4 values) {
  sums[0] = values.x;
  sums[1] = values.y;
  sums[2] = values.z;
  sums[3] = values.w;
}

template <class Element = Bf16>
__device__ inline void mma(float (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ < 800
  assign(sums, mma_without_tensor_cores<Element>(as_vector(sums), a, {b0, b1}));
#else
#define NYBBLE_MMA(types)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "               \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, Fp16>) {
    NYBBLE_MMA("f16.f16");
  } else {
    NYBBLE_MMA("bf16.bf16");
  }
#undef NYBBLE_MMA
#endif
}

// Four 8×8 matrices. Lane 8·m + r gives the address of row r of matrix m.
__device__ inline uint4 load_matrices(SharedAddress row) {
  uint4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(row)
               : "memory");
  return pairs;
}

__device__ inline uint4 load_matrices_transposed(SharedAddress row) {
  uint4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(row)
               : "memory");
  return pairs;
}

// An 8×8 matrix of which lane 4·g + t holds row g, columns 2t and 2t+1, before and after.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Byte offset of a row's 16-byte chunk, permuted so that eight rows of one chunk fall in different banks.
template <int kRowBytes>
__device__ inline int swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (row % 8)) * 16;
}

}  // namespace nybble::cuda::ptx
