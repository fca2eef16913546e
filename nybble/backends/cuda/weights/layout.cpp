#include "nybble/backends/cuda/weights/layout.h"

#include <algorithm>

#include "nybble/backends/cuda/backend.h"
#include "nybble/core/error.h"

namespace nybble::cuda {

int64_t packed_bytes(const WeightShape& shape) {
  const int64_t rows = shape.experts * StripGeometry::of(shape).strips * kStripRows;
  return row_factors_offset(shape) + (has_row_factors(shape.format) ? rows * 4 : 0);
}

int64_t fp8_scales_per_row(const WeightMatrix& matrix) {
  if (matrix.format != WeightFormat::kFp8) return 0;
  return matrix.recipe ? fp8_blocks(matrix.columns) : matrix.fp8_scales.scales_per_row;
}

void require_aligned_fp8_blocks(const WeightMatrix& source, const WeightShape& target, int64_t first_row) {
  if (fp8_scales_per_row(source) <= 1) return;
  // An MoE layer's second FP8 product takes one scale for a whole strip, and a shape does not say whether it
  // is for one.
  const int group = target.activations == Activations::kFp8 && !target.gated ? kStripRows : kStripRows / 2;
  const int64_t first = first_row % target.outputs();
  bool aligned = first % group == 0 && (source.rows % group == 0 || first + source.rows == target.outputs());
  for (int64_t row = 0; aligned && !source.recipe && row < source.rows; row += group) {
    aligned =
        source.fp8_scales.grid_row(row) == source.fp8_scales.grid_row(std::min(row + group, source.rows) - 1);
  }
  require(aligned, source.name, ": on a GPU, blocks of FP8 scales must start on multiples of ", group,
          " rows of their layer; use the cpu device", group == kStripRows ? ", or try bf16 activations" : "");
}

}  // namespace nybble::cuda
