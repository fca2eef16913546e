// The packed layout of weights on the GPU.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns, padded with zeros. The order
// is [expert][strip][tile], so a strip is one contiguous stream. A tile holds four 16×16 steps in the
// register layout of a tensor core's A operand, which mma.sync and wgmma share: lane 4·g + t reads 16 bytes
// and has its part of rows g and g + 8, the strip's two halves.
//
//   FP4 tile:  512 bytes of codes, [lane][half][32 columns]; then the scales, [g][half][block]
//   FP8 tile:  [32 columns][lane][even or odd columns][half], in words of four codes; then TileFactors
//   bf16 tile: [step][lane][8 columns][half], in pairs of values
//
// A word of FP4 codes is that of code_word.h; of lookup_word.h in a weight packed for FP8 activations; or the
// checkpoint's own, columns 8·t to 8·t + 7, in one packed for sm_120's native FP4.
// A weight that is packed for tcgen05 has the same strips and row factors, but see RowsGeometry.
//
// In a gated weight, half 0 of a strip is 8 gate rows and half 1 their up rows, so the lane that finishes a
// gate sum also has its up sum. NVFP4 and FP8 weights end with a float32 factor for each row, which lets
// every projection keep its own global scale, and every row its FP8 scale.
#pragma once

#include "nybble/formats/block_scaled.h"
#include "nybble/ops/packed_weight.h"

namespace nybble::cuda {

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;
constexpr int kTileCodeBytes = kStripRows * kTileColumns / 2;

constexpr int kFp8TileCodeBytes = kStripRows * kTileColumns;

// An FP8 block scale is any float, so it cannot join the codes exactly. Sums are kept in units of the current
// tile's scale instead, and multiplied by one of these after the tile. Each has a value for either half.
struct alignas(16) TileFactors {
  float onward[2];   // into the next tile's units; after the strip's last tile, the same as `closing`
  float closing[2];  // out of this tile's units: its scale, which is never zero
};

// A block whose scale is further than this below the greatest of its rows counts as zeros, so that sums
// cannot overflow in its units.
constexpr float kLeastFp8ScaleRatio = 0x1p-40F;

NYBBLE_HOST_DEVICE constexpr int tile_bytes(WeightFormat format) {
  const auto bytes = static_cast<int>(stored_bytes(format, int64_t{kStripRows} * kTileColumns));
  return format == WeightFormat::kFp8 ? bytes + int{sizeof(TileFactors)} : bytes;
}

inline bool has_lookup_words(const WeightShape& shape) {
  return shape.format == WeightFormat::kMxfp4 && shape.activations == Activations::kFp8;
}

inline bool has_plain_rows(const WeightShape& shape) {
  return shape.activations == Activations::kNativeFp4Rows;
}

// The format whose tile_bytes() a tile takes in shared memory. Plain rows' scales are copied four at a time,
// which for MXFP4 is two tiles' worth.
inline WeightFormat staged_format(const WeightShape& shape) {
  return has_plain_rows(shape) ? WeightFormat::kNvfp4 : shape.format;
}

constexpr bool has_row_factors(WeightFormat format) {
  return format == WeightFormat::kNvfp4 || format == WeightFormat::kFp8;
}

// Where a checkpoint row lives.
struct RowPlace {
  int strip;
  int half;
  int group;  // g: the row within the half
};

struct StripGeometry {
  int strips = 0;   // of one expert
  int tiles = 0;    // of one strip
  int columns = 0;  // without padding
  int outputs = 0;  // without padding; a gate row and its up row make one output
  int strip_bytes = 0;
  bool gated = false;

  static StripGeometry of(const WeightShape& shape) {
    const auto outputs = static_cast<int>(shape.outputs());
    const auto tiles = static_cast<int>(ceil_div(shape.columns, kTileColumns));
    return {.strips = ceil_div(outputs, shape.gated ? kStripRows / 2 : kStripRows),
            .tiles = tiles,
            .columns = static_cast<int>(shape.columns),
            .outputs = outputs,
            .strip_bytes = tiles * tile_bytes(shape.format),
            .gated = shape.gated};
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t strip_offset(int64_t expert, int strip) const {
    return (expert * strips + strip) * strip_bytes;
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE RowPlace place_of(int row) const {
    if (!gated) return {row / kStripRows, row / 8 % 2, row % 8};
    const int output = row % outputs;
    return {output / 8, row / outputs, output % 8};
  }

  // The output that a row contributes to. In padding it is `outputs` or more.
  [[nodiscard]] NYBBLE_HOST_DEVICE int output_of(RowPlace place) const {
    return place.group + (gated ? place.strip * 8 : place.strip * kStripRows + place.half * 8);
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t row_factor_index(int64_t expert, RowPlace place) const {
    return (expert * strips + place.strip) * kStripRows + place.half * 8 + place.group;
  }
};

// The layout that CUTLASS reads. Each expert has the checkpoint's rows of codes, in the order of their
// strips, and then their scales in 128x4 tiles. Zeros pad the columns to a whole tile of scales.
struct RowsGeometry {
  int rows;
  int columns;
  int scale_columns;

  static NYBBLE_HOST_DEVICE RowsGeometry of(const StripGeometry& strips, WeightFormat format) {
    const int scale_columns = round_up(strips.columns / block_size(format), kScaleTileColumns);
    return {strips.strips * kStripRows, scale_columns * block_size(format), scale_columns};
  }
  static RowsGeometry of(const WeightShape& shape) { return of(StripGeometry::of(shape), shape.format); }

  static NYBBLE_HOST_DEVICE int row_of(RowPlace place) {
    return place.strip * kStripRows + place.half * 8 + place.group;
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t code_offset(int64_t expert, int64_t row) const {
    return expert * expert_bytes() + row * (columns / 2);
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t scale_offset(int64_t expert, int row, int block) const {
    return code_offset(expert, rows) + swizzled_offset(row, block, scale_columns);
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t expert_bytes() const {
    return int64_t{rows} * (columns / 2) + int64_t{round_up(rows, kScaleTileRows)} * scale_columns;
  }
};

inline int64_t row_factors_offset(const WeightShape& shape) {
  if (has_plain_rows(shape)) return RowsGeometry::of(shape).code_offset(shape.experts, 0);
  return StripGeometry::of(shape).strip_offset(shape.experts, 0);
}

// 0 for a matrix of another format.
int64_t fp8_scales_per_row(const WeightMatrix& matrix);
// Refuses a matrix that would give different block scales to rows that share theirs in this layout.
void require_aligned_fp8_blocks(const WeightMatrix& source, const WeightShape& target, int64_t first_row);

// Offsets within a tile. `pair` is a column index within the tile, halved.
NYBBLE_HOST_DEVICE constexpr int bf16_pair_offset(RowPlace place, int pair) {
  return pair / 8 * 512 + (4 * place.group + pair % 4) * 16 + (pair / 4 % 2 * 2 + place.half) * 4;
}

// The word holds pairs t, t + 4, t + 8 and t + 12 of one run of 32 columns.
NYBBLE_HOST_DEVICE constexpr int code_word_offset(RowPlace place, int run, int t) {
  return (4 * place.group + t) * 16 + (place.half * 2 + run) * 4;
}

// The word holds columns 2·t + `parity` of each 8 in one run of 32.
NYBBLE_HOST_DEVICE constexpr int fp8_word_offset(RowPlace place, int run, int t, int parity) {
  return run * 512 + (4 * place.group + t) * 16 + (parity * 2 + place.half) * 4;
}

NYBBLE_HOST_DEVICE constexpr int scale_offset(WeightFormat format, RowPlace place, int block) {
  return kTileCodeBytes + (place.group * 2 + place.half) * (kTileColumns / block_size(format)) + block;
}

}  // namespace nybble::cuda
