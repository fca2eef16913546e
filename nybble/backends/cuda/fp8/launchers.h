// The tiled product on the FP8 tensor cores of Ada and sm_120. It takes the weights and the rule for
// activations of Hopper's FP8 pipeline. Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/workspace_parts.h"

namespace nybble::cuda {

// Device memory for E4M3 input, whose columns are in the order of fp8_place().
struct Fp8Rows {
  std::byte* codes;  // [rows, columns]
  float* scales;     // [rows, blocks]
  int columns;
  int blocks;  // 1, or one for each kFp8BlockColumns

  static Fp8Rows take(WorkspaceParts& parts, int64_t rows, int64_t columns, int64_t blocks = 1) {
    return {parts.take<std::byte>(rows * columns), parts.take<float>(rows * blocks),
            static_cast<int>(columns), static_cast<int>(blocks)};
  }
};

// Quantises dense float32 `values`, with a scale for each block.
void launch_fp8_block_quantizer(const MatrixView& values, const Fp8Rows& target,
                                const LaunchContext& context);

struct TiledFp8Product {
  PackedWeight weight;
  Fp8Rows input;
  MatrixView output;
  GatedActivation activation = {};
  GroupedTokens grouped = {};  // these three are as TiledWork takes them
  int64_t most_tiles = 0;
  int group_strips = kUngroupedStrips;
};

// kTokens is 16 or 64.
template <int kTokens>
void launch_tiled_fp8_product(const TiledFp8Product& product, const LaunchContext& context);

}  // namespace nybble::cuda
