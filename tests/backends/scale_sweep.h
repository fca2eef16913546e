// Weights that go through a range of scale bytes, with inputs and answers that pick out each one.
#pragma once

#include <cmath>
#include <optional>

#include "tests/backends/product_runs.h"

namespace nybble::test {

// A matrix in which block b of every row has the scale byte first + b, and one-hot inputs that pick out a
// column of each block.
struct Sweep {
  WeightFormat format;
  int first;
  int last;
  std::optional<float> fixed_hot_value = {};  // for types that cannot hold the usual ones

  [[nodiscard]] int64_t blocks() const { return last - first + 1; }
  [[nodiscard]] int64_t columns() const { return round_up(blocks() * block_size(format), 32); }
  [[nodiscard]] float global_scale() const { return format == WeightFormat::kNvfp4 ? 0.25F : 1; }
  [[nodiscard]] std::string describe() const {
    return concat(name_of(format), " scale bytes ", first, " to ", last);
  }

  [[nodiscard]] uint8_t scale_byte(int64_t block) const {
    return static_cast<uint8_t>(first + block % blocks());
  }

  [[nodiscard]] double scale(int64_t block) const {
    const int byte = scale_byte(block);
    if (format == WeightFormat::kMxfp4) return std::ldexp(1, byte - 127);
    const int exponent = byte >> 3 & 15;
    const double magnitude =
        exponent == 0 ? std::ldexp(byte & 7, -9) : std::ldexp(8 + (byte & 7), exponent - 10);
    return (byte < 128 ? magnitude : -magnitude) * global_scale();
  }

  [[nodiscard]] uint8_t code(int64_t row, int64_t column) const {
    // Under the two greatest UE8M0 scales, only codes up to 1.5 are sure to be finite floats.
    const bool huge = format == WeightFormat::kMxfp4 && scale_byte(column / 32) > 252;
    return static_cast<uint8_t>((row + 3 * column) & (huge ? 11 : 15));
  }

  [[nodiscard]] OwnedWeightMatrix matrix(int64_t rows) const {
    return fp4_matrix(
        format, rows, columns(), [&](int64_t row, int64_t column) { return code(row, column); },
        [&](int64_t, int64_t block) { return scale_byte(block); }, global_scale());
  }

  [[nodiscard]] int64_t hot_column(int64_t block) const {
    return block * block_size(format) + block * 5 % block_size(format);
  }

  // Exact in bf16 and as a block of int8, and of a size that keeps every product a normal float.
  [[nodiscard]] float hot_value(int64_t block) const {
    if (fixed_hot_value) return *fixed_hot_value;
    return std::ldexp(127.0F, format == WeightFormat::kMxfp4 ? (127 - scale_byte(block)) / 2 - 7 : -7);
  }

  [[nodiscard]] HostMatrix one_hot_inputs() const {
    HostMatrix input(blocks(), columns());
    for (int64_t block = 0; block < blocks(); ++block) input.at(block, hot_column(block)) = hot_value(block);
    return input;
  }

  [[nodiscard]] HostMatrix products(int64_t rows) const {
    constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    HostMatrix expected(blocks(), rows);
    for (int64_t block = 0; block < blocks(); ++block) {
      for (int64_t row = 0; row < rows; ++row) {
        const uint8_t bits = code(row, hot_column(block));
        const double weight = (bits < 8 ? 1 : -1) * kMagnitudes[bits & 7] * scale(block);
        expected.at(block, row) = static_cast<float>(weight * hot_value(block));
      }
    }
    return expected;
  }
};

// The activation is 64 × up: the gate has no weights, and a bias at which the sigmoid is 1.
inline TestWeights pass_up_through(OwnedWeightMatrix up) {
  const int64_t rows = up.matrix.rows;
  TestWeights weights;
  weights.add(fp4_matrix(
      up.matrix.format, rows, up.matrix.columns, [](int64_t, int64_t) { return 0; },
      [&](int64_t, int64_t) { return up.scales.front(); }));
  weights.add(std::move(up));
  weights.stack.gated = true;
  weights.stack.bias.assign(rows, 64);
  weights.stack.bias.resize(2 * rows, 0);
  return weights;
}

// Ones on the diagonal of a matrix that need not be square.
inline OwnedWeightMatrix ones_on_diagonal(WeightFormat format, int64_t rows, int64_t columns) {
  return fp4_matrix(
      format, rows, columns, [](int64_t row, int64_t column) { return row == column ? 2 : 0; },
      [&](int64_t, int64_t) { return format == WeightFormat::kNvfp4 ? 0x38 : 127; });
}

// A layer of one expert, with an input and its exact result.
struct SolvedMoe {
  MoeProblem problem;
  HostMatrix input;
  HostMatrix expected;
};

inline SolvedMoe sweep_up_projection(const Sweep& sweep) {
  constexpr int64_t kWidth = 32;
  MoeProblem problem{pass_up_through(sweep.matrix(kWidth)), {}};
  problem.down.add(ones_on_diagonal(sweep.format, sweep.columns(), kWidth));
  const HostMatrix products = sweep.products(kWidth);
  HostMatrix expected(sweep.blocks(), sweep.columns());
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t column = 0; column < kWidth; ++column)
      expected.at(row, column) = 64 * products.at(row, column);
  }
  return {problem, sweep.one_hot_inputs(), expected};
}

inline SolvedMoe sweep_down_projection(const Sweep& sweep) {
  // Input column b becomes the hot column of block b.
  const int64_t hidden = round_up(sweep.blocks(), 32);
  const uint8_t one = sweep.format == WeightFormat::kNvfp4 ? 0x38 : 127;
  MoeProblem problem{pass_up_through(fp4_matrix(
                         sweep.format, sweep.columns(), hidden,
                         [&](int64_t row, int64_t column) { return row == sweep.hot_column(column) ? 2 : 0; },
                         [&](int64_t, int64_t) { return one; })),
                     {}};
  problem.down.add(sweep.matrix(hidden));
  HostMatrix input(sweep.blocks(), hidden);
  for (int64_t block = 0; block < sweep.blocks(); ++block)
    input.at(block, block) = sweep.hot_value(block) / 64;
  return {problem, input, sweep.products(hidden)};
}

}  // namespace nybble::test
