// What the pipeline's warps share. Each has one role, and they meet only at barriers:
//
//   scheduler (1 warp)   takes the next item, announces it, and copies its weights    ─┐
//   gatherers (2 warps)  copy its input rows                                          ─┴─▶ ring of stages
//   multipliers (8)      expand two strips each, multiply, and store the results      ◀─── ring of stages
//   publisher (1 warp)   tells other blocks that a gated item is in memory
#pragma once

#include <cuda.h>

#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/ptx/barrier.cuh"
#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda::pipeline {

constexpr int kMultiplierWarps = 8;
constexpr int kGathererWarps = 2;
constexpr int kThreads = (kMultiplierWarps + 4) * 32;
constexpr int kWarpStrips = kItemStrips / kMultiplierWarps;

struct Product {
  CUtensorMap tile_map;  // the packed weight as [experts][strips][bytes of a strip]
  WeightView weight;
  const Bf16* input;
  int64_t input_stride;
  OutputView output;
  int strip_groups;
  bool wide_stores;  // the output is bf16, and can be written 16 bytes at a time
};

struct Parameters {
  Product products[2];
  GatedActivation activation;
  GroupedTokens grouped;  // all null for a dense product
  int dense_tokens;
  int dense_tile_tokens;
};

struct alignas(16) Item {
  TokenTile tile;  // with no tokens, there is no more work
  int tile_index;
  int product;
  int first_strip;
};

// One role's place in a ring.
template <int kSlots>
struct Cursor {
  int slot = 0;
  int lap = 0;  // parity

  __device__ void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    lap ^= 1;
  }
};

template <int kSlots>
struct RingBarriers {
  ptx::Barrier filled[kSlots];
  ptx::Barrier emptied[kSlots];

  __device__ void initialize(int writers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].initialize(writers);
      emptied[slot].initialize(readers);
    }
  }

  __device__ void wait_until_filled(Cursor<kSlots> cursor) { filled[cursor.slot].wait(cursor.lap); }
  __device__ void wait_until_emptied(Cursor<kSlots> cursor) { emptied[cursor.slot].wait(cursor.lap ^ 1); }
};

// One arrival for the whole warp, once all its lanes are here.
__device__ inline void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  barrier.arrive_if(lane_index() == 0);
}

constexpr int kItemSlots = 4;
using ItemCursor = Cursor<kItemSlots>;

template <class Tile>
struct SharedState {
  static constexpr int kStages = pipeline_stages(Tile::kFormat);
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  using StageCursor = Cursor<kStages>;

  // 64 columns of an item.
  struct alignas(1024) Stage {
    std::byte input[kItemInputBytes];
    std::byte weights[kItemStrips][kTileBytes];
  };

  Stage stages[kStages];
  uint4 transposed[kMultiplierWarps][2][32];
  Item items[kItemSlots];
  RingBarriers<kStages> stage_ring;
  RingBarriers<kItemSlots> item_ring;
  ptx::Barrier item_stored[kItemSlots];

  __device__ void initialize() {
    stage_ring.initialize(1 + kGathererWarps * 32, kMultiplierWarps);
    // The publisher frees an item's slot last: after the multipliers have stored it.
    item_ring.initialize(1, kGathererWarps + 1);
    for (ptx::Barrier& barrier : item_stored) barrier.initialize(kMultiplierWarps);
  }

  __device__ Item read_item(ItemCursor cursor) {
    item_ring.wait_until_filled(cursor);
    return items[cursor.slot];
  }
};

}  // namespace nybble::cuda::pipeline
