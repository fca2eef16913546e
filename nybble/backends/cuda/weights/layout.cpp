#include "nybble/backends/cuda/weights/layout.h"

#include "nybble/backends/cuda/backend.h"

namespace nybble::cuda {

int64_t packed_bytes(const WeightShape& shape) {
  const int64_t rows = shape.experts * StripGeometry::of(shape).strips * kStripRows;
  return row_factors_offset(shape) + (shape.format == WeightFormat::kNvfp4 ? rows * 4 : 0);
}

}  // namespace nybble::cuda
