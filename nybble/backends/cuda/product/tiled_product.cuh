// The product for many tokens. Each of a block's four warps takes whole strips; all share one tile of tokens.
//
//                  kTokens                    A stage of the ring holds 64 columns of the input tile and of
//                ┌─────────┐                  every strip. A weight is expanded once, in registers, and then
//   warp 0 strips│         │                  meets all the tokens.
//   warp 1 strips│  sums   │
//   ...          └─────────┘
#pragma once

#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda {

template <class Tile, int kTokens>
class TiledProduct {
 public:
  static constexpr Tiling kTiling = Tiling::of(Tile::kFormat, kTokens);
  static constexpr int kThreads = Tiling::kWarps * 32;

  // The block takes group `strip_group` of the expert's strips, and the first `tokens` of its token tile.
  __device__ TiledProduct(const WeightView& weight, int expert, int strip_group, int tokens)
      : weight_(weight),
        expert_(expert),
        first_strip_((strip_group * Tiling::kWarps + warp_index()) * kStrips),
        tokens_(tokens),
        weights_offset_(kInputBytes + warp_index() * kStrips * kTileBytes) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {  // past the last strip, repeat it and store nothing
      sources_[strip] =
          weight.strip(expert, min(first_strip_ + strip, weight.geometry.strips - 1)) + lane_index() * 16;
    }
  }

  // Call this first. It may run before the previous kernel has finished.
  __device__ void prefetch_weights() const {
#pragma unroll
    for (int tile = 0; tile < kStages - 1; ++tile) {
      if (tile < weight_.geometry.tiles) copy_weights(tile, tile * kStageBytes);
    }
  }

  // input_row(token) points to the input of a token of the tile.
  template <class InputRow>
  __device__ void multiply(InputRow input_row) {
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      inputs_[pass] = copied_token(pass) < tokens_ ? input_row(copied_token(pass)) : nullptr;
    }
    const int tiles = weight_.geometry.tiles;
#pragma unroll
    for (int tile = 0; tile < kStages - 1; ++tile) {
      if (tile < tiles) copy_input(tile, tile * kStageBytes);
      ptx::commit_copies();
    }
    int stage = 0;
    int free_stage = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();  // this stage has arrived, and every warp has left the one before
      if (tile + kStages - 1 < tiles) {
        copy_weights(tile + kStages - 1, free_stage);
        copy_input(tile + kStages - 1, free_stage);
      }
      ptx::commit_copies();
      multiply_stage(stage);
      free_stage = stage;
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
  }

  // The tile's tokens go to rows first_row, first_row + 1, ... of `output`.
  __device__ void store(GatedActivation activation, const OutputView& output, int first_row) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      RowPairWriter<typename Tile::Element>(weight_, expert_, first_strip_ + strip)
          .store_tokens(weight_.geometry, activation, output, first_row, tokens_, sums_[strip]);
    }
  }

 private:
  static constexpr int kStrips = kTiling.strips_per_warp;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kStageBytes = kTiling.stage_bytes(Tile::kFormat);
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  static constexpr int kInputBytes = kTokens * kInputTileBytes;
  static constexpr int kCopyPasses = ceil_div(kTokens * 8, kThreads);

  __device__ static int copied_token(int pass) { return (pass * kThreads + threadIdx.x) / 8; }
  __device__ static ptx::SharedAddress ring() { return ptx::shared_address(dynamic_shared_memory()); }

  __device__ void copy_weights(int tile, int stage) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      copy_tile<Tile>(ring() + weights_offset_ + strip * kTileBytes + lane_index() * 16 + stage,
                      sources_[strip] + tile * kTileBytes);
    }
  }

  // Rows past tokens_ are left as they are: they only reach sums that are never stored.
  __device__ void copy_input(int tile, int stage) const {
    const int chunk = threadIdx.x % 8;
    const int column = tile * kTileColumns + chunk * 8;
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      if (copied_token(pass) >= tokens_) continue;
      ptx::copy_16_or_zero(ring() + ptx::swizzled<kInputTileBytes>(copied_token(pass), chunk) + stage,
                           inputs_[pass] + column, column < weight_.geometry.columns);
    }
  }

  __device__ void multiply_stage(int stage) {
    Tile tiles[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      tiles[strip] = Tile(dynamic_shared_memory() + stage + weights_offset_ + strip * kTileBytes);
    }
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      uint4 weights[kStrips][2];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        weights[strip][0] = tiles[strip].step(step, weight_);
        weights[strip][1] = tiles[strip].step(step + 1, weight_);
      }
      const ptx::SharedAddress first_input =
          ring() + ptx::swizzled<kInputTileBytes>(lane_index() % 8, 2 * step + lane_index() / 8) + stage;
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group) {
        const uint4 input = ptx::load_matrices(first_input + group * 8 * kInputTileBytes);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          multiply_step<Tile>(sums_[strip][group], weights[strip][0], input.x, input.y);
          multiply_step<Tile>(sums_[strip][group], weights[strip][1], input.z, input.w);
        }
      }
    }
  }

  const WeightView& weight_;
  int expert_;
  int first_strip_;
  int tokens_;
  int weights_offset_;
  const std::byte* sources_[kStrips];
  const Bits16* inputs_[kCopyPasses];
  float sums_[kStrips][kTokens / 8][4] = {};
};

}  // namespace nybble::cuda
