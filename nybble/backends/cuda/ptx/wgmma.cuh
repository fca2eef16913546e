// Hopper's warpgroup products. Only code built for sm_90a may call these.
#pragma once

#include "nybble/backends/cuda/ptx/async_copy.cuh"

namespace nybble::cuda::ptx {

// Describes a B operand in shared memory: a row of 64 bf16 values for each token, swizzled as swizzled<128>()
// does, starting on a 1024-byte boundary. Add 2 to move on by a step of 16 columns.
__device__ inline uint64_t input_descriptor(SharedAddress rows) {
  constexpr uint64_t kSwizzle128 = 1ULL << 62;
  constexpr uint64_t kEightRowStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowStride | (rows & 0x3FFFF) >> 4;
}

__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define NYBBLE_SUMS_4(g) "+f"(sums[g][0]), "+f"(sums[g][1]), "+f"(sums[g][2]), "+f"(sums[g][3])
#define NYBBLE_SUMS_16(g) NYBBLE_SUMS_4(g), NYBBLE_SUMS_4(g + 1), NYBBLE_SUMS_4(g + 2), NYBBLE_SUMS_4(g + 3)

// 64 rows by 128 tokens. Each of the four warps gives 16 rows of A in the layout that mma() takes.
__device__ inline void wgmma(float (&sums)[16][4], const uint4& a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%"
      "27,"
      "%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%"
      "53,"
      "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
      : NYBBLE_SUMS_16(0), NYBBLE_SUMS_16(4), NYBBLE_SUMS_16(8), NYBBLE_SUMS_16(12)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

#undef NYBBLE_SUMS_16
#undef NYBBLE_SUMS_4

}  // namespace nybble::cuda::ptx
