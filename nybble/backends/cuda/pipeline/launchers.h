// Hopper's product for many tokens: one persistent block on each multiprocessor, built on wgmma.
// Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/ops/activation.h"

namespace nybble::cuda {

// A block works on one item at a time: 16 strips of one expert, times one tile of up to 128 tokens.
constexpr int kItemStrips = 16;
constexpr int kItemTokens = 128;
constexpr int kItemInputBytes = kItemTokens * kInputTileBytes;

NYBBLE_HOST_DEVICE constexpr int pipeline_stages(WeightFormat format) { return is_fp4(format) ? 8 : 4; }

// wgmma's swizzle repeats every 1024 bytes, so stages start on such boundaries.
NYBBLE_HOST_DEVICE constexpr int pipeline_stage_bytes(WeightFormat format) {
  return round_up(kItemInputBytes + kItemStrips * tile_bytes(format), 1024);
}

constexpr int kPipelineControlBytes = 9 * 1024;  // barriers, items, and room to transpose results

constexpr int pipeline_shared_bytes(WeightFormat format) {
  return pipeline_stages(format) * pipeline_stage_bytes(format) + kPipelineControlBytes;
}

struct PipelineProduct {
  PackedWeight weight;
  MatrixView input;
  MatrixView output;
};

// Device memory that describes tokens grouped by expert.
struct GroupedTokens {
  const TokenTile* tiles = nullptr;
  const int32_t* tile_count = nullptr;
  const int32_t* source_rows = nullptr;  // the input row of each grouped row
  int32_t* counters = nullptr;           // [1 + tiles], zeroed: items taken, then each tile's finished items
};

// One product of all the input's rows, in tiles of `tile_tokens`.
void launch_dense_pipeline(const PipelineProduct& product, GatedActivation activation, int tile_tokens,
                           const LaunchContext& context);

// Both products of an MoE layer in one launch. Their weights have one format, and `down` reads what `gate_up`
// writes.
void launch_grouped_pipeline(PipelineProduct gate_up, PipelineProduct down, GatedActivation activation,
                             const GroupedTokens& tokens, const LaunchContext& context);

}  // namespace nybble::cuda
