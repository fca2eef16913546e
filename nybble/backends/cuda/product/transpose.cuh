// A lane of a product's result holds two tokens of one column, but memory wants eight columns of one token.
#pragma once

#include "nybble/backends/cuda/ptx/wgmma.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

// `matrices` are four blocks of 8 columns by 8 tokens, kAcross of them side by side. Lane kAcross·t + b gets
// the columns of block b for token t. `scratch` is this warp's own shared memory.
template <int kAcross>
__device__ __forceinline__ uint4 columns_of_token(const uint4& matrices, uint4* scratch) {
  // Rotating each block's rows spreads both the store and the load over all banks.
  const auto place = [](int block, int token) { return block * 8 + (token + block * (8 / kAcross)) % 8; };
  ptx::store_matrices_transposed(ptx::shared_address(&scratch[place(lane_index() / 8, lane_index() % 8)]),
                                 matrices);
  __syncwarp();
  const int token = lane_index() / kAcross;
  return scratch[place(token / 8 * kAcross + lane_index() % kAcross, token % 8)];
}

}  // namespace nybble::cuda
