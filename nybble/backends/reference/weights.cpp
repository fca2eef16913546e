#include "nybble/backends/reference/weights.h"

#include <cstring>

#include "nybble/backends/reference/backend.h"

namespace nybble::reference {
namespace {

int64_t row_scale_bytes(const WeightShape& shape) {
  if (shape.format == WeightFormat::kFp8) return fp8_blocks(shape.columns) * int64_t{sizeof(float)};
  return scale_bytes(shape.format, shape.columns);
}

// A row is its global scale (NVFP4 only), its values, then its block scales.
struct RowLayout {
  explicit RowLayout(const WeightShape& shape)
      : values(shape.format == WeightFormat::kNvfp4 ? sizeof(float) : 0),
        scales(values + value_bytes(shape.format, shape.columns)),
        bytes(scales + row_scale_bytes(shape)) {}

  int64_t values;  // offset
  int64_t scales;  // offset
  int64_t bytes;
};

std::byte* row_start(const PackedWeight& weight, int64_t expert, int64_t row) {
  return weight.data + (expert * weight.shape.rows + row) * RowLayout(weight.shape).bytes;
}

}  // namespace

int64_t packed_bytes(const WeightShape& shape) { return shape.experts * shape.rows * RowLayout(shape).bytes; }

void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target, int64_t expert,
              int64_t row) {
  const RowLayout layout(target.shape);
  std::byte* start = row_start(target, expert, row);
  std::memcpy(start, &source.global_scale, layout.values);
  std::memcpy(start + layout.values, source.values + source_row * source.row_stride,
              layout.scales - layout.values);
  if (is_fp4(source.format)) {
    std::memcpy(start + layout.scales, source.scales + source_row * source.scale_row_stride,
                layout.bytes - layout.scales);
  } else if (source.format == WeightFormat::kFp8) {
    for (int64_t block = 0; block < fp8_blocks(source.columns); ++block) {
      const float scale = source.fp8_scales.at(source_row, block);
      std::memcpy(start + layout.scales + block * sizeof(float), &scale, sizeof(float));
    }
  }
}

void unpack_row(const PackedWeight& weight, int64_t expert, int64_t row, std::span<float> values) {
  const RowLayout layout(weight.shape);
  const std::byte* start = row_start(weight, expert, row);
  WeightMatrix matrix =
      WeightMatrix::dense({}, weight.shape.format, 1, weight.shape.columns, start + layout.values,
                          reinterpret_cast<const uint8_t*>(start + layout.scales));
  std::memcpy(&matrix.global_scale, start, layout.values);
  matrix.fp8_scales = {.data = start + layout.scales, .scales_per_row = fp8_blocks(matrix.columns)};
  decode_row(matrix, 0, values);
}

}  // namespace nybble::reference
