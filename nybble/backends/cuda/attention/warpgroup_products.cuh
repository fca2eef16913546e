// The products of attention's tiles on Hopper's wgmma, which reads the keys and values from shared memory.
#pragma once

#include "nybble/backends/cuda/attention/prefill_block.cuh"
#include "nybble/backends/cuda/ptx/wgmma_attention.cuh"

namespace nybble::cuda {

template <int kHead, class Operands =
                         TileOperands<kHead, warpgroup_tile(kHead).warps, warpgroup_tile(kHead).round_pages>>
struct WarpgroupProducts : Operands {
  using Page = typename Operands::Page;
  using Queries = typename Operands::Queries;

  __device__ static void score(ptx::SharedAddress keys, const Queries& queries,
                               typename Operands::Scores& scores) {
    const uint64_t first = ptx::input_descriptor(keys);
    const auto query = [&](int step) {
      if constexpr (is_wide(kHead)) {
        return ptx::input_descriptor(queries.warpgroup_rows()) + offset_of(step, Queries::kPartBytes);
      } else {
        return queries.step(step);
      }
    };
    ptx::pin_all(scores);
    ptx::wgmma_fence();
    ptx::add_scores<true>(scores, query(0), first);
#pragma unroll
    for (int step = 1; step < kHead / 16; ++step) {
      ptx::add_scores<false>(scores, query(step), first + offset_of(step, Page::kPartBytes));
    }
    finish(scores);
  }

  template <class WeightsOf>
  __device__ static void add_values(ptx::SharedAddress values, WeightsOf weights_of,
                                    typename Operands::Sums& sums) {
    const uint64_t first = ptx::transposed_descriptor(values, Page::kPartBytes);
    uint4 weights[Operands::kRoundPages];
#pragma unroll
    for (int page = 0; page < Operands::kRoundPages; ++page) weights[page] = ptx::pinned(weights_of(page));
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
    finish(sums);
  }

 private:
  // What takes a descriptor to a step of 16 columns.
  __device__ static int offset_of(int step, int part_bytes) {
    return (step / 4 * part_bytes + step % 4 * 32) / 16;
  }

  template <int kGroups>
  __device__ static void finish(float (&sums)[kGroups][4]) {
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin_all(sums);
  }
};

}  // namespace nybble::cuda
