// Hopper's product for many tokens: one persistent block on each multiprocessor, built on wgmma.
// Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/formats/fp8_activations.h"
#include "nybble/ops/activation.h"

namespace nybble::cuda {

// A block works on one item at a time: 16 strips of one expert, times one tile of up to 128 tokens.
constexpr int kItemStrips = 16;
constexpr int kItemTokens = 128;
constexpr int kItemInputBytes = kItemTokens * kInputTileBytes;

// A stage holds 128 bytes of each token's input: one weight tile's columns in 16 bits, or two tiles' in FP8.
struct PipelineShape {
  WeightFormat format;
  bool fp8 = false;

  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int stage_tiles() const { return fp8 ? 2 : 1; }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int strip_bytes() const {
    return stage_tiles() * tile_bytes(format);
  }
  // Copies that bring a stage's weights. Two FP8 tiles are wider than a box may be.
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int boxes() const {
    return format == WeightFormat::kFp8 ? stage_tiles() : 1;
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int stages() const {
    if (format == WeightFormat::kFp8) return fp8 ? 3 : 6;
    return is_fp4(format) && !fp8 ? 8 : 4;
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int shared_bytes() const {
    constexpr int kControlBytes = 9 * 1024;  // barriers, items, and room to transpose results
    // A gated item's results, each stage's two scales, and each multiplier's ratios.
    const int fp8_state_bytes = kItemTokens * (kFp8BlockColumns + 2 * stages() + 8) * 4;
    // wgmma's swizzle repeats every 1024 bytes, so stages start on such boundaries.
    const int stage_bytes = round_up(kItemInputBytes + kItemStrips * strip_bytes(), 1024);
    return stages() * stage_bytes + kControlBytes + (fp8 ? fp8_state_bytes : 0);
  }
};

struct PipelineProduct {
  PackedWeight weight;
  MatrixView input;
  MatrixView output;
  int group_strips = kUngroupedStrips;  // see LinearOp::groups; a multiple of kItemStrips
};

// Device memory that describes tokens grouped by expert.
struct GroupedTokens {
  const TokenTile* tiles = nullptr;
  const int32_t* tile_count = nullptr;
  const int32_t* source_rows = nullptr;  // the input row of each grouped row
  int32_t* counters = nullptr;           // [1 + tiles], zeroed: items taken, then each tile's finished items
  bool takes_most_experts = false;
};

// Device memory for quantised activations, whose columns are in the order of fp8_place().
struct Fp8Buffers {
  std::byte* input = nullptr;      // E4M3 [groups of a linear layer, tokens, hidden]
  float* input_scales = nullptr;   // [groups, tokens]
  std::byte* activated = nullptr;  // E4M3 [grouped rows, width]
  float* block_scales = nullptr;   // [token tiles, blocks of the width, kItemTokens]
};

// One product of all the input's rows, in tiles of `tile_tokens`. If `fp8` has an input, FP8 weights multiply
// that.
void launch_dense_pipeline(const PipelineProduct& product, GatedActivation activation, int tile_tokens,
                           const Fp8Buffers& fp8, const LaunchContext& context);

// The same in `parts` of the columns. In place of the output, it leaves bare sums as [parts, tokens, the
// weight's rows in strip order].
void launch_split_pipeline(PipelineProduct whole, float* partial_sums, int tile_tokens, int parts,
                           const LaunchContext& context);

// Both products of an MoE layer in one launch. Their weights have one format, and `down` reads what `gate_up`
// writes.
void launch_grouped_pipeline(PipelineProduct gate_up, PipelineProduct down, GatedActivation activation,
                             const GroupedTokens& tokens, const LaunchContext& context);

// The same on FP8 products, for weights packed for them. Inputs, and the gated output, are those of `fp8`.
void launch_fp8_pipeline(const PipelineProduct& gate_up, const PipelineProduct& down,
                         GatedActivation activation, const GroupedTokens& tokens, const Fp8Buffers& fp8,
                         const LaunchContext& context);

// Fills fp8.input and fp8.input_scales from a bf16 matrix.
void launch_fp8_quantizer(const MatrixView& input, const Fp8Buffers& fp8, const LaunchContext& context,
                          int groups = 1);

}  // namespace nybble::cuda
