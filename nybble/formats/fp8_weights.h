// The scales of FP8 weights. A weight is its E4M3 code times a float scale, which covers the whole matrix,
// one row, or a block of 128 x 128. The host's devices hold one scale for each 128 columns of each row, which
// serves all three.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nybble/core/portable.h"

namespace nybble {

constexpr int64_t kFp8WeightBlock = 128;

// The last block of a row or column may be short.
constexpr int64_t fp8_blocks(int64_t count) { return ceil_div(count, kFp8WeightBlock); }

// A row-major grid of scales over a matrix, in host memory of any alignment that it does not own.
struct Fp8Scales {
  enum class Type : uint8_t { kFloat32, kBFloat16, kFloat16, kUe8m0 };

  const std::byte* data = nullptr;
  Type type = Type::kFloat32;
  int64_t rows_per_scale = 1;
  int64_t scales_per_row = 1;  // 1, or fp8_blocks(columns)
  // Row r of a slice is row first_row + r · row_step of the matrix that the grid covers.
  int64_t first_row = 0;
  int64_t row_step = 1;

  [[nodiscard]] int64_t grid_row(int64_t row) const { return (first_row + row * row_step) / rows_per_scale; }
  // The scale of columns [kFp8WeightBlock · block, kFp8WeightBlock · (block + 1)) of a row.
  [[nodiscard]] float at(int64_t row, int64_t block) const;
};

}  // namespace nybble
