// The roles that move data and hand out work: scheduler, gatherers and publisher.
#pragma once

#include <cuda/atomic>

#include "nybble/backends/cuda/pipeline/fp8_scales.cuh"
#include "nybble/backends/cuda/pipeline/state.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda::pipeline {

// How many gated items of a token tile are in memory.
__device__ inline auto finished_items(const Parameters& parameters, const Item& item) {
  return ::cuda::atomic_ref<int32_t, ::cuda::thread_scope_device>(
      parameters.grouped.counters[1 + item.tile_index]);
}

__device__ inline Item dense_item(const Parameters& parameters, int index) {
  const auto [tokens, tile_tokens, parts] = parameters.dense;
  const int tiles = ceil_div(tokens, tile_tokens);
  const int part_items = tiles * parameters.products[0].strip_groups;
  if (index >= parts * part_items) return {};
  const auto [tile, strip_group] =
      place_in_band(index % part_items, tiles, parameters.products[0].strip_groups);
  const int first = tile * tile_tokens;
  return {
      {0, first, min(tile_tokens, tokens - first)}, tile, 0, strip_group * kItemStrips, index / part_items};
}

// All gated items come before all down items, and blocks take them in order from one counter. So whatever a
// down item waits for is already in the hands of a running block, and the wait cannot deadlock.
__device__ inline Item next_grouped_item(const Parameters& parameters) {
  int index = atomicAdd(parameters.grouped.counters, 1);
  const int tiles = *parameters.grouped.tile_count;
  const int gated_items = tiles * parameters.products[0].strip_groups;
  const int product = index < gated_items ? 0 : 1;
  index -= product * gated_items;
  const int strip_groups = parameters.products[product].strip_groups;
  const int tile = index / strip_groups;
  if (tile >= tiles) return {};
  return {parameters.grouped.tiles[tile], tile, product, index % strip_groups * kItemStrips};
}

// One thread.
template <class Tile>
__device__ void schedule_and_copy_weights(const Parameters& parameters, SharedState<Tile>& shared) {
  constexpr int kStripBytes = SharedState<Tile>::kStripBytes;
  typename SharedState<Tile>::StageCursor stage;
  ItemCursor slot;
  for (int index = blockIdx.x;; index += gridDim.x, slot.advance()) {
    shared.item_ring.wait_until_emptied(slot);
    const Item item =
        parameters.grouped.tiles != nullptr ? next_grouped_item(parameters) : dense_item(parameters, index);
    shared.items[slot.slot] = item;
    shared.item_ring.filled[slot.slot].arrive();
    if (item.tile.count == 0) return;

    const Product& product = parameters.products[item.product];
    for (int step = 0; step < product.stages; ++step, stage.advance()) {
      shared.stage_ring.wait_until_emptied(stage);
      ptx::Barrier& filled = shared.stage_ring.filled[stage.slot];
      filled.arrive_expecting(kItemStrips * kStripBytes);
      ptx::copy_box(
          ptx::shared_address(shared.stages[stage.slot].weights), &product.tile_map,
          {(item.part * product.stages + step) * (kStripBytes / 8), item.first_strip, item.tile.expert},
          filled);
    }
  }
}

// `thread` counts over the gatherer warps. Eight threads copy a token's 128 bytes, eight tokens a pass.
template <class Tile>
__device__ void gather_input(const Parameters& parameters, SharedState<Tile>& shared, int thread) {
  static_assert(kGathererWarps * 32 == 8 * 8);
  constexpr int kPasses = kItemTokens / 8;
  const int first_token = thread / 8;
  const int chunk = thread % 8;
  typename SharedState<Tile>::StageCursor stage;
  for (ItemCursor slot;; slot.advance()) {
    const Item item = shared.read_item(slot);
    if (item.tile.count == 0) return;
    arrive_as_warp(shared.item_ring.emptied[slot.slot]);

    const Product& product = parameters.products[item.product];
    const int32_t* source_rows = item.product == 0 ? parameters.grouped.source_rows : nullptr;
    const int passes = ceil_div(item.tile.count - first_token, 8);
    uint32_t rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows[pass] = item.tile.first + first_token + pass * 8;
      if (source_rows != nullptr && pass < passes) rows[pass] = source_rows[rows[pass]];
    }
    if (item.product == 1) {
      while (finished_items(parameters, item).load(::cuda::memory_order_acquire) <
             parameters.products[0].strip_groups) {
      }
    }

    const uint32_t stride = product.input_stride_bytes;
    const int row_bytes = product.input_row_bytes;
    const int stages = product.stages;
    ScaleGatherer scales;
    if constexpr (kIsFp8<Tile>) scales.start(parameters, item, thread);
    for (int step = 0; step < stages; ++step, stage.advance()) {
      const int offset = (item.part * stages + step) * kInputTileBytes + chunk * 16;
      const std::byte* source = product.input + offset;
      const ptx::SharedAddress target = ptx::shared_address(shared.stages[stage.slot].input) +
                                        ptx::swizzled<kInputTileBytes>(first_token, chunk);
      shared.stage_ring.wait_until_emptied(stage);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass >= passes) continue;  // stale rows only reach sums that are never stored
        ptx::copy_16_or_zero(target + pass * 8 * kInputTileBytes, source + uint64_t{rows[pass]} * stride,
                             offset < row_bytes);
      }
      if constexpr (kIsFp8<Tile>) scales.copy(parameters, step, stages, shared.fp8.scales[stage.slot]);
      shared.stage_ring.filled[stage.slot].arrive_after_copies();
    }
  }
}

// One warp. A release at device scope waits for the item's stores, and the multipliers should not.
template <class Tile>
__device__ void publish_items(const Parameters& parameters, SharedState<Tile>& shared) {
  for (ItemCursor slot;; slot.advance()) {
    const Item item = shared.read_item(slot);
    if (item.tile.count == 0) return;
    shared.item_stored[slot.slot].wait(slot.lap);
    if constexpr (kIsFp8<Tile>) {
      if (item.product == 0) quantize_item(parameters, item, shared.fp8.activated);
    }
    arrive_as_warp(shared.item_ring.emptied[slot.slot]);
    if (lane_index() == 0 && parameters.grouped.tiles != nullptr && item.product == 0) {
      finished_items(parameters, item).fetch_add(1, ::cuda::memory_order_release);
    }
  }
}

}  // namespace nybble::cuda::pipeline
