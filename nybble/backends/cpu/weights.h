// Finds and packs the tiles that tile_layout.h describes.
#pragma once

#include "nybble/backends/cpu/tile_layout.h"
#include "nybble/ops/packed_weight.h"

namespace nybble::cpu {

inline int outputs_per_tile(const WeightShape& shape) { return shape.gated ? kHalfTileRows : kTileRows; }

inline int64_t tiles_per_expert(const WeightShape& shape) {
  return ceil_div(shape.outputs(), outputs_per_tile(shape));
}

inline int64_t tile_bytes(const WeightShape& shape) {
  int64_t float_scales = shape.format == WeightFormat::kNvfp4 ? 1 : 0;
  if (shape.format == WeightFormat::kFp8) float_scales = fp8_blocks(shape.columns);
  return float_scales * kFloatScaleBytes + stored_bytes(shape.format, kTileRows * shape.columns);
}

inline std::byte* tile_start(const PackedWeight& weight, int64_t expert, int64_t tile) {
  return weight.data + (expert * tiles_per_expert(weight.shape) + tile) * tile_bytes(weight.shape);
}

void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target, int64_t expert,
              int64_t row);

}  // namespace nybble::cpu
