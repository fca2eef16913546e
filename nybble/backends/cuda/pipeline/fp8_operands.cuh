// The two operands of the pipeline's FP8 products: weights, and E4M3 activations.
#pragma once

#include <cuda_fp8.h>

#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda::pipeline {

constexpr int kRunColumns = 32;

// Four values times `inverse_scale`, in one word.
__device__ inline uint32_t to_e4m3(float4 values, float inverse_scale) {
  const auto two = [&](float low, float high) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({low * inverse_scale, high * inverse_scale}, __NV_SATFINITE, __NV_E4M3);
  };
  return two(values.x, values.y) | two(values.z, values.w) << 16;
}

// Two neighbouring MXFP4 tiles of lookup words. step(s) expands columns [32·s, 32·s + 32) exactly into an A
// operand, in the order of fp8_place().
struct LookupTiles {
  using Element = E5m2;
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  Mxfp4Codes tiles[2];

  LookupTiles() = default;
  __device__ explicit LookupTiles(const std::byte* first)
      : tiles{Mxfp4Codes(first), Mxfp4Codes(first + tile_bytes(kFormat))} {}

  __device__ uint4 step(int index, const WeightView& weight) const {
    return tiles[index / 2].fp8_run(index % 2, weight);
  }
};

// Two neighbouring FP8 tiles, whose words are A operands as they are. A dense product has a kernel of its
// own: one that could finish items both ways would spill.
template <bool kDense>
struct StoredFp8Tiles {
  using Element = E4m3;
  static constexpr WeightFormat kFormat = WeightFormat::kFp8;
  static constexpr int kTileDistance = kItemStrips * tile_bytes(kFormat);  // each tile has its own box
  const std::byte* first;

  __device__ uint4 step(int index, const WeightView&) const {
    return reinterpret_cast<const uint4*>(first + index / 2 * kTileDistance)[index % 2 * 32 + lane_index()];
  }

  // The block scale of each half, which the two tiles share.
  __device__ float2 scales() const {
    return *reinterpret_cast<const float2*>(first + kFp8TileCodeBytes + offsetof(TileFactors, closing));
  }
};

}  // namespace nybble::cuda::pipeline
