// The product for many tokens. Each of a block's four warps takes whole strips; all share one tile of tokens.
//
//                  kTokens                    A stage of the ring holds 64 columns of the input tile and of
//                ┌─────────┐                  every strip. A weight is expanded once, in registers, and then
//   warp 0 strips│         │                  meets all the tokens.
//   warp 1 strips│  sums   │
//   ...          └─────────┘
#pragma once

#include "nybble/backends/cuda/product/tiled_input.cuh"
#include "nybble/backends/cuda/weights/tile_source.cuh"

namespace nybble::cuda {

// `Input` copies the tokens into a stage and multiplies by them, as TiledInput does.
template <class Tile, int kTokens, class Input = TiledInput<Tile, kTokens>>
class TiledProduct {
 public:
  static constexpr Tiling kTiling = Input::kTiling;

  // The block takes group `strip_group` of the expert's strips, and the first `tokens` of its token tile.
  __device__ TiledProduct(const WeightView& weight, int expert, int strip_group, int tokens)
      : weight_(weight),
        expert_(expert),
        first_strip_((strip_group * Tiling::kWarps + warp_index()) * kStrips),
        tokens_(tokens),
        weights_offset_(kInputBytes + warp_index() * kStrips * kTileBytes) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {  // past the last strip, repeat it and store nothing
      sources_[strip] = {weight, expert, min(first_strip_ + strip, weight.geometry.strips - 1)};
    }
  }

  // Call this first. It may run before the previous kernel has finished.
  __device__ void prefetch_weights() const {
#pragma unroll
    for (int tile = 0; tile < kStages - 1; ++tile) {
      if (tile < weight_.geometry.tiles) copy_weights(tile, tile * kStageBytes);
    }
  }

  __device__ void multiply(const Input& input) {
    const int tiles = weight_.geometry.tiles;
#pragma unroll
    for (int tile = 0; tile < kStages - 1; ++tile) {
      if (tile < tiles) input.copy(tile, tile * kStageBytes);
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
        input.copy(tile + kStages - 1, free_stage);
      }
      ptx::commit_copies();
      multiply_stage(input, tile, stage);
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

  // The same for a gated weight, without the activation.
  __device__ void store_sides(const OutputView& output, int first_row) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const RowPairWriter<typename Tile::Element> writer(weight_, expert_, first_strip_ + strip);
      for_each_token(tokens_, sums_[strip], [&](int token, float gate_sum, float up_sum) {
        writer.store_sides(weight_.geometry, output, first_row + token, gate_sum, up_sum);
      });
    }
  }

  __device__ void scale_sums(float factor) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) scale_strip(strip, {factor, factor});
  }

 private:
  static constexpr int kStrips = kTiling.strips_per_warp;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kStageBytes = kTiling.stage_bytes(Tile::kFormat);
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  static constexpr int kInputBytes = kTokens * kTiling.token_bytes;

  __device__ void copy_weights(int tile, int stage) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      sources_[strip].copy(tiled_ring() + weights_offset_ + strip * kTileBytes + lane_index() * 16 + stage,
                           tile);
    }
  }

  __device__ void multiply_stage(const Input& input, int tile, int stage) {
    Tile tiles[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      tiles[strip] = TileSource<Tile>::read(
          dynamic_shared_memory() + stage + weights_offset_ + strip * kTileBytes, tile);
    }
    input.multiply(tiles, tile, stage, sums_);
    if constexpr (Tile::kFormat == WeightFormat::kFp8) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) scale_strip(strip, tiles[strip].factors_after(false));
    }
  }

  __device__ void scale_strip(int strip, float2 factors) {
#pragma unroll
    for (float(&group)[4] : sums_[strip]) scale_halves(group, factors);
  }

  const WeightView& weight_;
  int expert_;
  int first_strip_;
  int tokens_;
  int weights_offset_;
  TileSource<Tile> sources_[kStrips];
  float sums_[kStrips][kTokens / 8][4] = {};
};

}  // namespace nybble::cuda
