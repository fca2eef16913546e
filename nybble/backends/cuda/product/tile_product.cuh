// One tile of weights times up to 8 tokens, which are the columns of the tensor core's B operand.
#pragma once

#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda {

// B operands, for two steps each.
struct InputTile {
  uint4 left;
  uint4 right;
};

// From a plain row in shared memory. Lane 8·c + r passes chunk c of token r.
__device__ inline InputTile load_input_tile(ptx::SharedAddress chunk) {
  return {ptx::load_matrices(chunk), ptx::load_matrices(chunk + kInputTileBytes / 2)};
}

// The tile's four steps go to `even` and `odd` in turn. FP8's sums stay in the tile's units.
template <class Tile>
__device__ __forceinline__ void multiply_steps(const Tile& tile, const WeightView& weight,
                                               const InputTile& input, float (&even)[4], float (&odd)[4]) {
  multiply_step<Tile>(even, tile.step(0, weight), input.left.x, input.left.y);
  multiply_step<Tile>(odd, tile.step(1, weight), input.left.z, input.left.w);
  multiply_step<Tile>(even, tile.step(2, weight), input.right.x, input.right.y);
  multiply_step<Tile>(odd, tile.step(3, weight), input.right.z, input.right.w);
}

// For a strip's tiles in order, whose sums are complete after the `last`. Two chains of products hide the
// tensor core's latency.
template <class Tile>
__device__ __forceinline__ void multiply_tile(const Tile& tile, const WeightView& weight,
                                              const InputTile& input, bool last, float (&chains)[2][4]) {
  multiply_steps(tile, weight, input, chains[0], chains[1]);
  if constexpr (Tile::kFormat == WeightFormat::kFp8) {
    for (float(&chain)[4] : chains) scale_halves(chain, tile.factors_after(last));
  }
}

__device__ inline void add_chains(const float (&chains)[2][4], float (&sums)[4]) {
#pragma unroll
  for (int index = 0; index < 4; ++index) sums[index] = chains[0][index] + chains[1][index];
}

// Exact for a dividend below 2^21, in a quarter of an integer division's instructions.
__device__ inline int quotient(int dividend, int divisor) {
  return static_cast<int>((static_cast<float>(dividend) + 0.5F) *
                          fast_reciprocal(static_cast<float>(divisor)));
}

}  // namespace nybble::cuda
