// The role that copies an item's input rows into the ring. Eight threads copy a token's 128 bytes of a stage,
// so the two warps take eight tokens in a pass.
#pragma once

#include "nybble/backends/cuda/pipeline/fp8_scales.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda::pipeline {

template <class Tile>
class Gatherer {
 public:
  // `thread` counts over the gatherer warps.
  __device__ Gatherer(const Parameters& parameters, SharedState<Tile>& shared, int thread)
      : parameters_(parameters), shared_(shared), thread_(thread) {}

  // With few tokens a stage lasts about 600 cycles, which is too short to step over the passes that have no
  // token. So there is a loop for each range of counts.
  __device__ __forceinline__ void run() {
    for (ItemCursor slot;; slot.advance()) {
      const Item item = shared_.read_item(slot);
      const int tokens = item.tile.count;
      if (tokens == 0) return;
      shared_.item_ring.emptied[slot.slot].arrive();
      if (tokens <= 16) {
        gather<0, 2>(item);
      } else if (tokens <= 32) {
        gather<2, 4>(item);
      } else if (tokens <= 64) {
        gather<4, 8>(item);
      } else if (tokens <= 96) {
        gather<8, 12>(item);
      } else {
        gather<12, kItemTokens / 8>(item);
      }
    }
  }

 private:
  static_assert(kGathererWarps * 32 == 8 * 8);

  // The item's tokens fill kFullPasses, and fit in kPasses.
  template <int kFullPasses, int kPasses>
  __device__ __forceinline__ void gather(const Item& item) {
    const Product& product = parameters_.products[item.product];
    const int first_token = thread_ / 8;
    const int chunk = thread_ % 8;
    // A row with no token keeps stale values, which only reach sums that are never stored.
    const auto has_token = [&](int pass) {
      return pass < kFullPasses || first_token + pass * 8 < item.tile.count;
    };
    const int32_t* source_rows = item.product == 0 ? parameters_.grouped.source_rows : nullptr;
    // A group has its own columns of the input, but its own rows once that is quantised.
    const int first_row = item.tile.first + (kIsFp8<Tile> ? item.group * parameters_.dense.count : 0);
    const std::byte* input = product.input + (kIsFp8<Tile> ? 0 : item.group * product.input_row_bytes);
    uint32_t rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows[pass] = first_row + first_token + pass * 8;
      if (source_rows != nullptr && has_token(pass)) rows[pass] = source_rows[rows[pass]];
    }
    if (item.product == 1) wait_for_gated_items(item);

    const uint32_t stride = product.input_stride_bytes;
    const int row_bytes = product.input_row_bytes;
    const int stages = product.stages;
    ScaleGatherer scales;
    if constexpr (kIsFp8<Tile>) scales.start(parameters_, item, thread_);
#pragma unroll 1
    for (int step = 0; step < stages; ++step, stage_.advance()) {
      const int offset = (item.part * stages + step) * kInputTileBytes + chunk * 16;
      const std::byte* source = input + offset;
      const ptx::SharedAddress target = ptx::shared_address(shared_.stages[stage_.slot].input) +
                                        ptx::swizzled<kInputTileBytes>(first_token, chunk);
      shared_.stage_ring.wait_until_emptied(stage_);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (!has_token(pass)) continue;
        ptx::copy_16_or_zero(target + pass * 8 * kInputTileBytes, source + uint64_t{rows[pass]} * stride,
                             offset < row_bytes);
      }
      if constexpr (kIsFp8<Tile>) scales.copy(parameters_, step, stages, shared_.fp8.scales[stage_.slot]);
      shared_.stage_ring.filled[stage_.slot].arrive_after_copies();
    }
  }

  __device__ void wait_for_gated_items(const Item& item) const {
    while (finished_items(parameters_, item).load(::cuda::memory_order_acquire) <
           parameters_.products[0].strip_groups) {
    }
  }

  const Parameters& parameters_;
  SharedState<Tile>& shared_;
  int thread_;
  typename SharedState<Tile>::StageCursor stage_;
};

}  // namespace nybble::cuda::pipeline
