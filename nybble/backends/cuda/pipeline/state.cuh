// What the pipeline's warps share. Each has one role, and they meet only at barriers:
//
//   scheduler (1 warp)   takes the next item, announces it, and copies its weights    ─┐
//   gatherers (2 warps)  copy its input rows                                          ─┴─▶ ring of stages
//   multipliers (8)      expand two strips each, multiply, and store the results      ◀─── ring of stages
//   publisher (1 warp)   tells other blocks that a gated item is in memory, after quantising it for FP8
#pragma once

#include <cuda.h>

#include <cuda/atomic>

#include "nybble/backends/cuda/pipeline/fp8_operands.cuh"
#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/product/idle_prefetch.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"
#include "nybble/backends/cuda/weights/tile.cuh"
#include "nybble/plan/kernel.h"

namespace nybble::cuda::pipeline {

constexpr int kMultiplierWarps = 8;
constexpr int kGathererWarps = 2;
constexpr int kThreads = (kMultiplierWarps + 4) * 32;
constexpr int kWarpStrips = kItemStrips / kMultiplierWarps;

struct Product {
  CUtensorMap tile_map;  // the packed weight as [experts][strips][bytes of a strip]
  WeightView weight;
  const std::byte* input;
  uint32_t input_stride_bytes;
  int input_row_bytes;
  int group_strips;
  OutputView output;
  int strip_groups;
  int stages;        // of one item
  bool wide_stores;  // the output is of 16 bits, and can be written 16 bytes at a time
};

struct DenseTokens {
  int count;
  int tile_tokens;
  int parts;  // of the columns; each has its own rows of the output
};

struct Parameters {
  Product products[2];
  GatedActivation activation;
  GroupedTokens grouped;  // all null for a dense product
  DenseTokens dense;
  Fp8Buffers fp8;
  bool reads_once = false;  // two items seldom have the same weights
  GuessedExperts guessed = {};
};

struct alignas(16) Item {
  TokenTile tile;  // with no tokens, there is no more work
  int tile_index;
  int product;
  int first_strip;
  int16_t part;
  int16_t group;  // of a grouped linear layer
};

// How many gated items of a token tile are in memory.
__device__ inline auto finished_items(const Parameters& parameters, const Item& item) {
  return ::cuda::atomic_ref<int32_t, ::cuda::thread_scope_device>(
      parameters.grouped.counters[1 + item.tile_index]);
}

// One role's place in a ring.
template <int kSlots>
struct Cursor : ptx::RingCursor {
  __device__ void advance() { RingCursor::advance(kSlots); }

  // The slot before this one, on the next lap.
  __device__ Cursor previous_again() const {
    return slot == 0 ? Cursor{{kSlots - 1, lap}} : Cursor{{slot - 1, lap ^ 1}};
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

constexpr int kItemSlots = 4;
using ItemCursor = Cursor<kItemSlots>;

template <class Tile>
constexpr bool kIsFp8 = sizeof(typename Tile::Element) == 1;

template <class Tile>
constexpr PipelineShape kShape{Tile::kFormat, kIsFp8<Tile>};

// Of each token's input in a stage, and in the stage after it.
struct StageScales {
  float own[kItemTokens];
  float next[kItemTokens];
};

// [16 tokens][t]: for tokens 2·t, 2·t + 1, 2·t + 8 and 2·t + 9, whose sums are in lanes 4·g + t.
using ScaleRatios = float4[kItemTokens / 16][4];

template <int kStages, bool kUsed>
struct Fp8State {};

template <int kStages>
struct Fp8State<kStages, true> {
  alignas(128) std::byte activated[kItemTokens * kFp8BlockColumns * sizeof(float)];  // a gated item's results
  StageScales scales[kStages];
  ScaleRatios ratios[kMultiplierWarps];
};

template <class Tile>
struct SharedState {
  static constexpr int kStages = kShape<Tile>.stages();
  static constexpr int kBoxes = kShape<Tile>.boxes();
  static constexpr int kBoxWidth = kShape<Tile>.strip_bytes() / kBoxes;  // in bytes
  using StageCursor = Cursor<kStages>;

  struct alignas(1024) Stage {
    std::byte input[kItemInputBytes];
    std::byte weights[kBoxes][kItemStrips][kBoxWidth];
  };

  Stage stages[kStages];
  uint4 transposed[kMultiplierWarps][2][32];
  Item items[kItemSlots];
  RingBarriers<kStages> stage_ring;
  RingBarriers<kItemSlots> item_ring;
  ptx::Barrier item_stored[kItemSlots];
  Fp8State<kStages, kIsFp8<Tile>> fp8;

  __device__ void initialize() {
    stage_ring.initialize(1 + kGathererWarps * 32, kMultiplierWarps);
    // The publisher frees an item's slot last: after the multipliers have stored it.
    item_ring.initialize(1, (kGathererWarps + 1) * 32);
    for (ptx::Barrier& barrier : item_stored) barrier.initialize(kMultiplierWarps * 32);
  }

  __device__ Item read_item(ItemCursor cursor) {
    item_ring.wait_until_filled(cursor);
    return items[cursor.slot];
  }
};

// kernel.cuh defines it.
template <class Tile>
void launch_kernel(const Parameters& parameters, const LaunchContext& context);

}  // namespace nybble::cuda::pipeline
