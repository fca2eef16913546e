// The products of attention's tiles on mma.sync. Each warp loads the keys and values into its own registers.
#pragma once

#include "nybble/backends/cuda/attention/prefill_block.cuh"

namespace nybble::cuda {

template <int kHead,
          class Operands = TileOperands<kHead, warp_tile(kHead).warps, warp_tile(kHead).round_pages>>
struct WarpProducts : Operands {
  using Page = typename Operands::Page;

  __device__ static void score(ptx::SharedAddress keys, const typename Operands::Queries& queries,
                               typename Operands::Scores& scores) {
    const int slot = lane_index() / 16 * 8 + lane_index() % 8;
#pragma unroll
    for (int step = 0; step < kHead / 16; ++step) {
      const uint4 query = queries.step(step);
#pragma unroll
      for (int page = 0; page < Operands::kRoundPages; ++page) {
        const uint4 key = ptx::load_matrices(keys + page * Page::kStride + step / 4 * Page::kPartBytes +
                                             Page::place_of(slot, 2 * step % 8 + lane_index() / 8 % 2));
        ptx::mma(scores[2 * page], query, key.x, key.y);
        ptx::mma(scores[2 * page + 1], query, key.z, key.w);
      }
    }
  }

  template <class WeightsOf>
  __device__ static void add_values(ptx::SharedAddress values, WeightsOf weights_of,
                                    typename Operands::Sums& sums) {
#pragma unroll
    for (int page = 0; page < Operands::kRoundPages; ++page) {
      const uint4 weights = weights_of(page);
#pragma unroll
      for (int step = 0; step < kHead / 16; ++step) {
        const uint4 value = ptx::load_matrices_transposed(
            values + page * Page::kStride + step / 4 * Page::kPartBytes +
            Page::place_of(lane_index() % 16, 2 * step % 8 + lane_index() / 16));
        ptx::mma(sums[2 * step], weights, value.x, value.y);
        ptx::mma(sums[2 * step + 1], weights, value.z, value.w);
      }
    }
  }
};

}  // namespace nybble::cuda
