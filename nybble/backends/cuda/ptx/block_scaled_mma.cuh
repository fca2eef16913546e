// The block-scaled mma.sync of sm_120 and sm_121, and its twin in ordinary arithmetic, under which Hopper
// tests everything around the instruction. A holds E2M1 weights; kInput is B's format.
//
//   kInput  shape     a word holds                      a scale covers
//   NVFP4   m16n8k64  w = 8 nibbles                     16 elements; four UE4M3 bytes, the first lowest
//   MXFP8   m16n8k32  w = 4 bytes; A's in bits 2 to 5   all 32; one UE8M0 byte, the lowest
//
// Lane 4·g + t holds C as in mma.cuh, and these words:
//
//   k starts at     A, row g    A, row g + 8    B, column g
//   w·t             [0]         [1]             [0]
//   w·t + 4·w       [2]         [3]             [1]
//
// With selectors of 0, lane 4·g gives the scales of row g and of column g.
// Lane 4·g + 1 gives those of row g + 8.
#pragma once

#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/formats/block_scaled.h"

// Plain targets, such as sm_120, lack it. CUDA 12.8 has no family targets, and so not their macro.
#if (defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 12) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define NYBBLE_HAS_BLOCK_SCALED_MMA
#endif

namespace nybble::cuda::ptx {

template <class Words>
struct Scaled {
  Words words;
  uint32_t scales;
};

namespace detail {

template <BlockFormat kInput>
__device__ double dot_of_words(uint32_t a, uint32_t b) {
  constexpr bool kNibbles = kInput == BlockFormat::kNvfp4;
  double dot = 0;
#pragma unroll 1
  for (int shift = 0; shift < 32; shift += kNibbles ? 4 : 8) {
    dot += kNibbles ? E2M1::decode(a >> shift & 15) * E2M1::decode(b >> shift & 15)
                    : E2M1::decode(a >> (shift + 2) & 15) * E4M3::decode(b >> shift & 0xFF);
  }
  return dot;
}

// The scale of word `index`, of the 8 along a row or column.
template <BlockFormat kInput>
__device__ double scale_of_word(uint32_t scales, int index) {
  if (kInput == BlockFormat::kNvfp4) return E4M3::decode(scales >> index / 2 * 8 & 0x7F);
  return UE8M0::decode(scales & 0xFF);
}

// It reads only the lanes that the instruction reads. Products are exact, and each sum is rounded once.
template <BlockFormat kInput>
__device__ __noinline__ float block_scaled_twin(float sum, int element, Scaled<uint4> a, Scaled<uint2> b) {
  const int half = element / 2;
  const int row_lanes = lane_index() / 4 * 4;
  const int column_lanes = (lane_index() % 4 * 2 + element % 2) * 4;
  const uint32_t row_scales = __shfl_sync(kAllLanes, a.scales, row_lanes + half);
  const uint32_t column_scales = __shfl_sync(kAllLanes, b.scales, column_lanes);
  const uint2 row = half == 0 ? uint2{a.words.x, a.words.z} : uint2{a.words.y, a.words.w};
  double total = sum;
#pragma unroll 1
  for (int index = 0; index < 8; ++index) {
    const auto word_of = [&](uint2 words, int lanes) {
      return __shfl_sync(kAllLanes, index < 4 ? words.x : words.y, lanes + index % 4);
    };
    total += dot_of_words<kInput>(word_of(row, row_lanes), word_of(b.words, column_lanes)) *
             scale_of_word<kInput>(row_scales, index) * scale_of_word<kInput>(column_scales, index);
  }
  return static_cast<float>(total);
}

}  // namespace detail

template <BlockFormat kInput>
__device__ inline void block_scaled_mma(float (&sums)[4], const Scaled<uint4>& a, const Scaled<uint2>& b) {
#ifdef NYBBLE_HAS_BLOCK_SCALED_MMA
#define NYBBLE_MMA(form)                                                                                \
  asm("mma.sync.aligned." form                                                                          \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0,0}, %11, {0,0};"                  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                      \
      : "r"(a.words.x), "r"(a.words.y), "r"(a.words.z), "r"(a.words.w), "r"(b.words.x), "r"(b.words.y), \
        "r"(a.scales), "r"(b.scales))
  if constexpr (kInput == BlockFormat::kNvfp4) {
    NYBBLE_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  } else {
    NYBBLE_MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0");
  }
#undef NYBBLE_MMA
#else
#pragma unroll
  for (int element = 0; element < 4; ++element) {
    sums[element] = detail::block_scaled_twin<kInput>(sums[element], element, a, b);
  }
#endif
}

}  // namespace nybble::cuda::ptx
