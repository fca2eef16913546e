// The tokens of a tiled product, as 16-bit values: how they reach a stage of the ring, and meet its weights.
#pragma once

#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda {

// A stage is a byte offset from here, and starts with its tokens.
__device__ inline ptx::SharedAddress tiled_ring() { return ptx::shared_address(dynamic_shared_memory()); }

template <class Tile, int kTokens>
class TiledInput {
 public:
  static constexpr Tiling kTiling = Tiling::of(Tile::kFormat, kTokens);

  // input_row(token) points to the input of each of the tile's first `tokens`.
  template <class InputRow>
  __device__ TiledInput(const WeightView& weight, int tokens, InputRow input_row)
      : weight_(weight), tokens_(tokens) {
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      rows_[pass] = copied_token(pass) < tokens ? input_row(copied_token(pass)) : nullptr;
    }
  }

  // Rows past tokens_ are left as they are: they only reach sums that are never stored.
  __device__ void copy(int tile, int stage) const {
    const int chunk = threadIdx.x % 8;
    const int column = tile * kTileColumns + chunk * 8;
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      if (copied_token(pass) >= tokens_) continue;
      ptx::copy_16_or_zero(tiled_ring() + ptx::swizzled<kInputTileBytes>(copied_token(pass), chunk) + stage,
                           rows_[pass] + column, column < weight_.geometry.columns);
    }
  }

  template <int kStrips>
  __device__ void multiply(const Tile (&tiles)[kStrips], int /*tile*/, int stage,
                           float (&sums)[kStrips][kTokens / 8][4]) const {
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      uint4 weights[kStrips][2];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        weights[strip][0] = tiles[strip].step(step, weight_);
        weights[strip][1] = tiles[strip].step(step + 1, weight_);
      }
      const ptx::SharedAddress first_input =
          tiled_ring() + ptx::swizzled<kInputTileBytes>(lane_index() % 8, 2 * step + lane_index() / 8) +
          stage;
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group) {
        const uint4 input = ptx::load_matrices(first_input + group * 8 * kInputTileBytes);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          multiply_step<Tile>(sums[strip][group], weights[strip][0], input.x, input.y);
          multiply_step<Tile>(sums[strip][group], weights[strip][1], input.z, input.w);
        }
      }
    }
  }

 private:
  static constexpr int kThreads = Tiling::kWarps * 32;
  static constexpr int kCopyPasses = ceil_div(kTokens * 8, kThreads);

  __device__ static int copied_token(int pass) { return (pass * kThreads + threadIdx.x) / 8; }

  const WeightView& weight_;
  int tokens_;
  const Bits16* rows_[kCopyPasses];
};

}  // namespace nybble::cuda
