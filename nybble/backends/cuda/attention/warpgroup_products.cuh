// The products of attention's tiles on Hopper's wgmma, which reads the keys and values from shared memory.
#pragma once

#include "nybble/backends/cuda/attention/prefill_block.cuh"
#include "nybble/backends/cuda/ptx/wgmma_attention.cuh"

namespace nybble::cuda {

template <int kHead, class Operands =
                         TileOperands<kHead, warpgroup_tile(kHead).warps, warpgroup_tile(kHead).round_pages>>
struct WarpgroupProducts : Operands {
  using Page = typename Operands::Page;
  // This leaves registers for one round's weights beside the next one's scores.
  using Queries = SharedQueries<kHead, Operands::kRows>;
  using Weights = uint4[Operands::kRoundPages];

  __device__ static void score(ptx::SharedAddress keys, const Queries& queries,
                               typename Operands::Scores& scores) {
    start_scores(keys, queries, scores);
    finish<0>(scores);
  }

  __device__ static void start_scores(ptx::SharedAddress keys, const Queries& queries,
                                      typename Operands::Scores& scores) {
    const uint64_t first = ptx::input_descriptor(keys);
    const uint64_t rows = ptx::input_descriptor(queries.warpgroup_rows());
    ptx::pin_all(scores);
    ptx::wgmma_fence();
    ptx::add_scores<true>(scores, rows, first);
#pragma unroll
    for (int step = 1; step < kHead / 16; ++step) {
      ptx::add_scores<false>(scores, rows + offset_of(step, Queries::kPartBytes),
                             first + offset_of(step, Page::kPartBytes));
    }
    ptx::wgmma_commit();
  }

  template <class WeightsOf>
  __device__ static void add_values(ptx::SharedAddress values, WeightsOf weights_of,
                                    typename Operands::Sums& sums) {
    Weights weights;
#pragma unroll
    for (int page = 0; page < Operands::kRoundPages; ++page) weights[page] = ptx::pinned(weights_of(page));
    start_values(values, weights, sums);
    finish<0>(sums);
  }

  __device__ static void start_values(ptx::SharedAddress values, const Weights& weights,
                                      typename Operands::Sums& sums) {
    const uint64_t first = ptx::transposed_descriptor(values, Page::kPartBytes);
    ptx::pin_all(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int page = 0; page < Operands::kRoundPages; ++page) {
      const uint64_t rows = first + page * Page::kStride / 16;
      if constexpr (is_wide(kHead)) {
        auto& halves = reinterpret_cast<float(&)[2][16][4]>(sums);
        ptx::add_transposed(halves[0], weights[page], rows);
        ptx::add_transposed(halves[1], weights[page], rows + 2 * Page::kPartBytes / 16);
      } else {
        ptx::add_transposed(sums, weights[page], rows);
      }
    }
    ptx::wgmma_commit();
  }

  // Waits for all but the kPending latest products.
  template <int kPending, int kGroups>
  __device__ static void finish(float (&sums)[kGroups][4]) {
    ptx::wgmma_wait<kPending>();
    ptx::pin_all(sums);
  }

 private:
  // What takes a descriptor to a step of 16 columns.
  __device__ static int offset_of(int step, int part_bytes) {
    return (step / 4 * part_bytes + step % 4 * 32) / 16;
  }
};

}  // namespace nybble::cuda
