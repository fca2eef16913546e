// The packed layout of weights on the GPU.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns, padded with zeros. The order
// is [expert][strip][tile], so a strip is one contiguous stream. A tile holds four 16×16 steps in the
// register layout of a tensor core's A operand, which mma.sync and wgmma share: lane 4·g + t reads 16 bytes
// and has its part of rows g and g + 8, the strip's two halves.
//
//   FP4 tile:  512 bytes of codes, [lane][half][32 columns]; then the scales, [g][half][block]
//   bf16 tile: [step][lane][8 columns][half], in pairs of values
//
// A word of codes is that of code_word.h, or of lookup_word.h in a weight packed for FP8 activations.
//
// In a gated weight, half 0 of a strip is 8 gate rows and half 1 their up rows, so the lane that finishes a
// gate sum also has its up sum. NVFP4 weights end with a float32 factor for each row, which lets every
// projection keep its own global scale.
#pragma once

#include "nybble/formats/minifloat.h"
#include "nybble/ops/packed_weight.h"

namespace nybble::cuda {

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;
constexpr int kTileCodeBytes = kStripRows * kTileColumns / 2;

// FP8 weights have no layout here: assess_product() rejects them.
NYBBLE_HOST_DEVICE constexpr int tile_bytes(WeightFormat format) {
  constexpr int64_t kCount = int64_t{kStripRows} * kTileColumns;
  return static_cast<int>((is_fp4(format) ? kCount / 2 : kCount * plain_bytes(format)) +
                          scale_bytes(format, kCount));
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

inline int64_t row_factors_offset(const WeightShape& shape) {
  return StripGeometry::of(shape).strip_offset(shape.experts, 0);
}

// Offsets within a tile. `pair` is a column index within the tile, halved.
NYBBLE_HOST_DEVICE constexpr int bf16_pair_offset(RowPlace place, int pair) {
  return pair / 8 * 512 + (4 * place.group + pair % 4) * 16 + (pair / 4 % 2 * 2 + place.half) * 4;
}

// The word holds pairs t, t + 4, t + 8 and t + 12 of one run of 32 columns.
NYBBLE_HOST_DEVICE constexpr int code_word_offset(RowPlace place, int run, int t) {
  return (4 * place.group + t) * 16 + (place.half * 2 + run) * 4;
}

NYBBLE_HOST_DEVICE constexpr int scale_offset(WeightFormat format, RowPlace place, int block) {
  return kTileCodeBytes + (place.group * 2 + place.half) * (kTileColumns / block_size(format)) + block;
}

}  // namespace nybble::cuda
