#include "nybble/backends/cpu/weights.h"

#include <algorithm>
#include <cstring>

#include "nybble/backends/cpu/backend.h"

namespace nybble::cpu {
namespace {

void pack_bfloat16_row(const std::byte* values, int64_t columns, std::byte* tile, int64_t lane) {
  constexpr int64_t kSize = sizeof(uint16_t);
  std::byte* target = tile + lane % kHalfTileRows * kLaneBytes + lane / kHalfTileRows * kSize;
  for (int64_t column = 0; column < columns; ++column) {
    std::memcpy(target + column * kTileRows * kSize, values + column * kSize, kSize);
  }
}

void pack_fp8_row(const WeightMatrix& source, int64_t row, std::byte* tile, int64_t lane) {
  static_assert(kFp8ScaleColumns == kFp8WeightBlock);
  const std::byte* codes = source.values + row * source.row_stride;
  for (int64_t first = 0; first < source.columns; first += kFp8WeightBlock) {
    const float scale = source.fp8_scales.at(row, first / kFp8WeightBlock) * kFp8ScaleFactor;
    std::memcpy(tile + lane * sizeof(float), &scale, sizeof(float));
    tile += kFloatScaleBytes;
    const int64_t end = std::min(first + kFp8WeightBlock, source.columns);
    for (int64_t column = first; column < end; ++column, tile += kTileRows) tile[lane] = codes[column];
  }
}

void pack_fp4_row(const WeightMatrix& source, int64_t row, std::byte* tile, int64_t lane) {
  if (source.format == WeightFormat::kNvfp4) {
    std::memcpy(tile + lane * sizeof(float), &source.global_scale, sizeof(float));
    tile += kFloatScaleBytes;
  }
  const std::byte* codes = source.values + row * source.row_stride;
  const uint8_t* scales = source.scales + row * source.scale_row_stride;
  const int64_t blocks = scale_bytes(source.format, source.columns);
  const int groups = block_size(source.format) / kLaneColumns;
  for (int64_t block = 0; block < blocks; ++block) {
    tile[lane] = std::byte{scales[block]};
    tile += kTileRows;
    for (int group = 0; group < groups; ++group) {
      std::memcpy(tile + lane * kLaneBytes, codes, kLaneBytes);
      codes += kLaneBytes;
      tile += kGroupBytes;
    }
  }
}

}  // namespace

int64_t packed_bytes(const WeightShape& shape) {
  return shape.experts * tiles_per_expert(shape) * tile_bytes(shape);
}

void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target, int64_t expert,
              int64_t row) {
  const WeightShape& shape = target.shape;
  const int64_t output = row % shape.outputs();
  const bool up_row = row >= shape.outputs();
  std::byte* tile = tile_start(target, expert, output / outputs_per_tile(shape));
  const int64_t lane = output % outputs_per_tile(shape) + (up_row ? kHalfTileRows : 0);
  if (is_fp4(shape.format)) return pack_fp4_row(source, source_row, tile, lane);
  if (shape.format == WeightFormat::kFp8) return pack_fp8_row(source, source_row, tile, lane);
  pack_bfloat16_row(source.values + source_row * source.row_stride, shape.columns, tile, lane);
}

}  // namespace nybble::cpu
