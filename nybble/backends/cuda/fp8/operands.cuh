// The operands of a tiled product on FP8 mma.sync.
//
// In an m16n8k32 product, lane 4·g + t holds C as in mma.cuh, and words of four codes:
//   A (16×32): [0] row g, k 4t   [1] row g+8, k 4t   [2] row g, k 4t+16   [3] row g+8, k 4t+16
//   B (32×8):  [0] column g, k 4t                    [1] column g, k 4t+16
#pragma once

#include "nybble/backends/cuda/fp8/launchers.h"
#include "nybble/backends/cuda/product/tiled_input.cuh"

// Hopper and sm_100 take the instruction too, but convert its operands to fp16. Hopper's tests use that.
#if __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12040
#define NYBBLE_HAS_FP8_MMA
#endif

namespace nybble::cuda {

// Tile is Fp8Tile, or Mxfp4Tile<true>.
template <class Tile>
__device__ inline void fp8_mma(float (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#define NYBBLE_MMA(types)                                          \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (Tile::kFormat == WeightFormat::kFp8) {
    NYBBLE_MMA("e4m3.e4m3");
  } else {
    NYBBLE_MMA("e5m2.e4m3");
  }
#undef NYBBLE_MMA
}

// Takes the place of TiledInput. In a stage, a token has a tile's codes and then their scale.
template <class Tile, int kTokens>
class Fp8Input {
 public:
  static constexpr Tiling kTiling = Tiling::fp8(Tile::kFormat, kTokens);

  // Two threads copy each token. source_row(token) is its row of `input`.
  template <class SourceRow>
  __device__ Fp8Input(const WeightView& weight, const Fp8Rows& input, int tokens, SourceRow source_row)
      : weight_(weight), input_(input) {
    static_assert(2 * kTokens <= Tiling::kWarps * 32);
    if (threadIdx.x / 2 < tokens) row_ = source_row(threadIdx.x / 2);
  }

  __device__ void copy(int tile, int stage) const {
    if (row_ < 0) return;
    const ptx::SharedAddress token = tiled_ring() + stage + threadIdx.x / 2 * kTiling.token_bytes;
    const std::byte* codes = input_.codes + int64_t{row_} * input_.columns + tile * kTileColumns;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int offset = run * 32 + threadIdx.x % 2 * 16;
      ptx::copy_16_or_zero(token + offset, codes + offset, tile * kTileColumns + offset < input_.columns);
    }
    if (threadIdx.x % 2 != 0) return;
    const int block = min(tile * kTileColumns / kFp8BlockColumns, input_.blocks - 1);
    ptx::copy_4(token + kTileColumns, input_.scales + int64_t{row_} * input_.blocks + block);
  }

  // FP8 tensor cores keep fewer bits than float32 has, so each tile's products start from zero.
  template <int kStrips>
  __device__ void multiply(const Tile (&tiles)[kStrips], int /*tile*/, int stage,
                           float (&sums)[kStrips][kTokens / 8][4]) const {
    uint4 weights[kStrips][2];
#pragma unroll
    for (int index = 0; index < 2 * kStrips; ++index)
      weights[index / 2][index % 2] = run_of(tiles[index / 2], index % 2);
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      const int first = stage + group * 8 * kTiling.token_bytes;
      const uint4 input = ptx::load_matrices(tiled_ring() + first + lane_index() % 8 * kTiling.token_bytes +
                                             lane_index() / 8 * 16);
      const auto scale_of = [&](int token) {
        return *reinterpret_cast<const float*>(dynamic_shared_memory() + first + token * kTiling.token_bytes +
                                               kTileColumns);
      };
      const float scales[2] = {scale_of(lane_index() % 4 * 2), scale_of(lane_index() % 4 * 2 + 1)};
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float products[4] = {};
        fp8_mma<Tile>(products, weights[strip][0], input.x, input.y);
        fp8_mma<Tile>(products, weights[strip][1], input.z, input.w);
#pragma unroll
        for (int index = 0; index < 4; ++index)
          sums[strip][group][index] = fmaf(products[index], scales[index % 2], sums[strip][group][index]);
      }
    }
  }

 private:
  __device__ uint4 run_of(const Fp8Tile& tile, int run) const { return tile.runs[run]; }
  __device__ uint4 run_of(const Mxfp4Codes& tile, int run) const { return tile.fp8_run(run, weight_); }

  const WeightView& weight_;
  const Fp8Rows& input_;
  int row_ = -1;
};

}  // namespace nybble::cuda
