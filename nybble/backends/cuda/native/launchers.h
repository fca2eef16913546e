// The tiled product on block-scaled tensor cores, for weights packed for native FP4. Plain C++, shared by
// planner and launchers.
#pragma once

#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/workspace_parts.h"
#include "nybble/formats/native_activations.h"
#include "nybble/ops/quantize.h"

namespace nybble::cuda {

// Device memory for the quantised input of a weight, with row-major scales.
struct NativeRows {
  // Zeros pad a row to this, so that a copy of four scales is aligned and inside it.
  static constexpr int kColumnMultiple = 2 * kTileColumns;

  BlockScaledShape shape;
  BlockScaledView view;

  NativeRows(const WeightShape& weight, int64_t rows, WorkspaceParts& parts)
      : shape{native_activation_format(weight.format), round_up(weight.columns, kColumnMultiple), false},
        view{parts.take<uint8_t>(rows * shape.row_bytes()), parts.take<uint8_t>(rows * shape.blocks()),
             rows} {}

  [[nodiscard]] NativeRows slice(int64_t first, int64_t rows) const {
    NativeRows part = *this;
    part.view = {view.codes + first * shape.row_bytes(), view.scales + first * shape.blocks(), rows};
    return part;
  }
};

// Quantises bf16 `values` for `weight`. If they have twice its columns, it takes SiLU(gate) · up of them.
void launch_native_quantizer(const MatrixView& values, const PackedWeight& weight,
                             const BlockScaledShape& shape, const BlockScaledView& target,
                             const LaunchContext& context);

struct NativeProduct {
  PackedWeight weight;
  NativeRows input;
  MatrixView output;  // if it has a column for every row of a gated weight, the activation is left out
  GatedActivation activation = {};
  GroupedTokens grouped = {};  // these three are as TiledWork takes them
  int64_t most_tiles = 0;
  int group_strips = kUngroupedStrips;
};

// kTokens is 16 or 64.
template <int kTokens>
void launch_native_product(const NativeProduct& product, const LaunchContext& context);

}  // namespace nybble::cuda
