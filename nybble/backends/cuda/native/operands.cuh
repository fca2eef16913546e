// The operands of a tiled product on block-scaled tensor cores.
#pragma once

#include "nybble/backends/cuda/native/launchers.h"
#include "nybble/backends/cuda/product/tiled_input.cuh"
#include "nybble/backends/cuda/ptx/block_scaled_mma.cuh"

namespace nybble::cuda {

// One lane's part of a weight tile: one A operand for NVFP4, and one for each 32 columns for MXFP4.
template <WeightFormat kStored>
struct NativeTile {
  using Element = Bf16;  // of the results
  static constexpr WeightFormat kFormat = kStored;
  static constexpr int kSteps = kFormat == WeightFormat::kNvfp4 ? 1 : 2;
  uint4 codes;
  uint32_t scales;

  NativeTile() = default;
  __device__ explicit NativeTile(const std::byte* tile)
      : codes(reinterpret_cast<const uint4*>(tile)[lane_index()]),
        scales(row_scales<kFormat>(tile, lane_index() % 2)) {}

  __device__ ptx::Scaled<uint4> step(int index) const {
    if constexpr (kFormat == WeightFormat::kNvfp4) return {{codes.x, codes.z, codes.y, codes.w}, scales};
    const uint2 low = spread(index == 0 ? codes.x : codes.y);
    const uint2 high = spread(index == 0 ? codes.z : codes.w);
    return {{low.x, high.x, low.y, high.y}, scales >> 8 * index};
  }

 private:
  // Eight codes, each in the middle of a byte. The instruction expects other columns in this lane, but the
  // order within a block is free, so long as the input's is the same.
  __device__ static uint2 spread(uint32_t word) {
    const uint32_t even = word << 2 & 0x3C3C3C3C;
    const uint32_t odd = word >> 2 & 0x3C3C3C3C;
    return {select_bytes(even, odd, 0x5140), select_bytes(even, odd, 0x7362)};
  }
};

// Takes the place of TiledInput. In a stage, a token has a tile's codes and then the word that holds their
// scales.
template <class Tile, int kTokens>
class NativeInput {
 public:
  static constexpr Tiling kTiling = Tiling::native(Tile::kFormat, kTokens);

  // Two threads copy each token. source_row(token) is its row of `input`.
  template <class SourceRow>
  __device__ NativeInput(const NativeRows& input, int tokens, SourceRow source_row) {
    static_assert(2 * kTokens <= Tiling::kWarps * 32);
    if (threadIdx.x / 2 >= tokens) return;
    const int64_t first_column = source_row(threadIdx.x / 2) * input.shape.columns;
    codes_ = input.view.codes + code_bytes(kInput, first_column);
    scales_ = input.view.scales + first_column / block_size(kInput);
  }

  __device__ void copy(int tile, int stage) const {
    if (codes_ == nullptr) return;
    const ptx::SharedAddress token = tiled_ring() + stage + threadIdx.x / 2 * kTiling.token_bytes;
#pragma unroll
    for (int pass = 0; pass < kCodeBytes / 32; ++pass) {
      const int offset = pass * 32 + threadIdx.x % 2 * 16;
      ptx::copy_16(token + offset, codes_ + tile * kCodeBytes + offset);
    }
    if (threadIdx.x % 2 == 0) ptx::copy_4(token + kCodeBytes, scales_ + tile * kBlocks / 4 * 4);
  }

  template <int kStrips>
  __device__ void multiply(const Tile (&tiles)[kStrips], int tile, int stage,
                           float (&sums)[kStrips][kTokens / 8][4]) const {
    const std::byte* own_token = dynamic_shared_memory() + stage + lane_index() / 4 * kTiling.token_bytes;
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step) {
      ptx::Scaled<uint4> weights[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) weights[strip] = tiles[strip].step(step);
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group) {
        const ptx::Scaled<uint2> input = load(own_token + group * 8 * kTiling.token_bytes, tile, step);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          ptx::block_scaled_mma<kInput>(sums[strip][group], weights[strip], input);
        }
      }
    }
  }

 private:
  static constexpr BlockFormat kInput = native_activation_format(Tile::kFormat);
  static constexpr int kCodeBytes = code_bytes(kInput, kTileColumns);
  static constexpr int kBlocks = kTileColumns / block_size(kInput);

  // Columns 8·t to 8·t + 7 of each 32, as the weights have them.
  __device__ static ptx::Scaled<uint2> load(const std::byte* token, int tile, int step) {
    const int t = lane_index() % 4;
    if constexpr (kInput == BlockFormat::kNvfp4) {
      const auto* words = reinterpret_cast<const uint32_t*>(token);
      return {{words[t], words[4 + t]}, words[kCodeBytes / 4]};
    } else {
      return {reinterpret_cast<const uint2*>(token)[4 * step + t],
              static_cast<uint8_t>(token[kCodeBytes + tile * kBlocks % 4 + step])};
    }
  }

  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
};

}  // namespace nybble::cuda
