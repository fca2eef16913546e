// The roles that hand out work and report it done: scheduler and publisher.
#pragma once

#include "nybble/backends/cuda/pipeline/fp8_scales.cuh"
#include "nybble/backends/cuda/pipeline/state.cuh"

namespace nybble::cuda::pipeline {

__device__ inline Item dense_item(const Parameters& parameters, int index) {
  const auto [tokens, tile_tokens, parts] = parameters.dense;
  const int tiles = ceil_div(tokens, tile_tokens);
  const int part_items = tiles * parameters.products[0].strip_groups;
  if (index >= parts * part_items) return {};
  const auto [tile, strip_group] =
      place_in_band(index % part_items, tiles, parameters.products[0].strip_groups);
  const int first = tile * tile_tokens;
  const int first_strip = strip_group * kItemStrips;
  return {.tile = {0, first, min(tile_tokens, tokens - first)},
          .tile_index = tile,
          .first_strip = first_strip,
          .part = static_cast<int16_t>(index / part_items),
          .group = static_cast<int16_t>(first_strip / parameters.products[0].group_strips)};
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
  constexpr int kBoxes = SharedState<Tile>::kBoxes;
  constexpr int kBoxWidth = SharedState<Tile>::kBoxWidth;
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
      filled.arrive_expecting(kBoxes * kItemStrips * kBoxWidth);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int place = (item.part * product.stages + step) * kBoxes + box;
        ptx::copy_box(ptx::shared_address(shared.stages[stage.slot].weights[box]), &product.tile_map,
                      {place * (kBoxWidth / 8), item.first_strip, item.tile.expert}, filled,
                      parameters.reads_once);
      }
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
    const bool feeds_down = parameters.grouped.tiles != nullptr && item.product == 0;
    if constexpr (kIsFp8<Tile>) {
      if (feeds_down) quantize_item(parameters, item, shared.fp8.activated);
    }
    shared.item_ring.emptied[slot.slot].arrive();
    __syncwarp();  // the release below must cover every lane's stores
    if (lane_index() == 0 && feeds_down) {
      finished_items(parameters, item).fetch_add(1, ::cuda::memory_order_release);
    }
  }
}

}  // namespace nybble::cuda::pipeline
