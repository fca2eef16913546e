// Quantises activations in blocks, and back. formats/block_scaled.h has the arithmetic. Each operation's
// bytes(tokens) is the memory that it must read and write.
#pragma once

#include <algorithm>
#include <string>

#include "nybble/core/device_description.h"
#include "nybble/formats/block_scaled.h"
#include "nybble/ops/activation.h"

namespace nybble {

// A quantised matrix, of any number of rows.
struct BlockScaledShape {
  BlockFormat format = BlockFormat::kNvfp4;
  int64_t columns = 0;
  bool swizzled = true;  // the scales are in 128x4 tiles; otherwise they are row-major
  // If not 0, rows are sorted by expert. Each expert has its own global scale, and starts a tile of scales.
  int64_t experts = 0;

  [[nodiscard]] constexpr int64_t blocks() const { return columns / block_size(format); }
  [[nodiscard]] constexpr int64_t row_bytes() const { return code_bytes(format, columns); }
  [[nodiscard]] constexpr int64_t scale_columns() const {
    return swizzled ? round_up(blocks(), kScaleTileColumns) : blocks();
  }
  // Enough however the rows are shared among experts.
  [[nodiscard]] constexpr int64_t scale_rows(int64_t rows) const {
    if (!swizzled) return rows;
    const int64_t groups = std::min(std::max<int64_t>(experts, 1), rows);
    return (rows + groups * (kScaleTileRows - 1)) / kScaleTileRows * kScaleTileRows;
  }
  [[nodiscard]] constexpr int64_t scale_offset(int64_t scale_row, int64_t block) const {
    return swizzled ? swizzled_offset(scale_row, block, scale_columns()) : scale_row * blocks() + block;
  }

  bool operator==(const BlockScaledShape&) const = default;
};

// Its memory on a device.
struct BlockScaledView {
  uint8_t* codes = nullptr;   // [rows, row_bytes()], dense
  uint8_t* scales = nullptr;  // scale_rows × scale_columns() bytes
  int64_t scale_rows = 0;
  const float* global_scales = nullptr;  // NVFP4 only: [experts], or [1]
  // Both [experts + 1]: each expert's first row, and its first row of scales, a multiple of 128. Rows from
  // expert_offsets[experts] on belong to no expert, and are written as zeros.
  const int32_t* expert_offsets = nullptr;
  const int32_t* blockscale_offsets = nullptr;
};

// output = SiLU(gate) · up, worked in float32 and rounded once.
struct SiluAndMulOp {
  static constexpr std::string_view kName = "silu_and_mul";

  int64_t columns = 0;
  DType dtype = DType::kBFloat16;
  float limit = GatedActivation{}.limit;  // clamps gate and up first, as GatedActivation does

  struct Arguments {
    MatrixView input;   // [tokens, 2 * columns]: the gate half, then the up half
    MatrixView output;  // [tokens, columns]

    [[nodiscard]] int64_t tokens() const { return input.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const { return 3 * tokens * columns * size_of(dtype); }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const SiluAndMulOp&) const = default;
};

// Writes every byte of its output: padding is zero.
struct QuantizeOp {
  static constexpr std::string_view kName = "quantize";

  BlockScaledShape shape;
  DType dtype = DType::kBFloat16;
  bool silu_and_mul = false;  // quantises what the same back end's SiluAndMulOp would make of the input
  int64_t zero_columns = 0;   // the last of shape.columns, in whole blocks, which have no input

  [[nodiscard]] constexpr int64_t width() const { return shape.columns - zero_columns; }
  [[nodiscard]] constexpr int64_t input_columns() const { return silu_and_mul ? 2 * width() : width(); }

  struct Arguments {
    MatrixView input;  // [tokens, input_columns()]
    BlockScaledView output;

    [[nodiscard]] int64_t tokens() const { return input.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return tokens * (input_columns() * size_of(dtype) + shape.row_bytes() + shape.blocks());
  }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const QuantizeOp&) const = default;
};

struct DequantizeOp {
  static constexpr std::string_view kName = "dequantize";

  BlockScaledShape shape;
  DType dtype = DType::kBFloat16;

  struct Arguments {
    BlockScaledView input;
    MatrixView output;  // [tokens, shape.columns]

    [[nodiscard]] int64_t tokens() const { return output.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return tokens * (shape.columns * size_of(dtype) + shape.row_bytes() + shape.blocks());
  }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const DequantizeOp&) const = default;
};

}  // namespace nybble
