// Scales at the edges of their formats. Mistakes here give fluent, wrong text, and random weights miss them.
#include <cmath>

#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

// A matrix in which block b of every row has the scale byte first + b, and one-hot inputs that pick out a
// column of each block.
struct Sweep {
  WeightFormat format;
  int first;
  int last;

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

constexpr std::array kSweeps = {
    Sweep{WeightFormat::kNvfp4, 0x00, 0x7E}, Sweep{WeightFormat::kNvfp4, 0x80, 0xFE},  // negative scales
    Sweep{WeightFormat::kMxfp4, 110, 134},   Sweep{WeightFormat::kMxfp4, 0, 20},
    Sweep{WeightFormat::kMxfp4, 234, 254},   Sweep{WeightFormat::kMxfp4, 60, 190},
    Sweep{WeightFormat::kMxfp4, 0, 254}};

using LinearScales = LinearTest;

TEST_P(LinearScales, EveryScaleByteIsExact) {
  for (const Sweep& sweep : kSweeps) {
    LinearProblem problem;
    problem.weights.add(sweep.matrix(32));
    if (!admits(problem.op(), sweep.blocks())) continue;
    EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(sweep.one_hot_inputs(), {.float_output = true}),
                         sweep.products(32), 0))
        << sweep.describe() << ", one for each row";
  }
}

TEST_P(LinearScales, ZeroBlocksMayHaveAnyScale) {
  LinearProblem problem;  // of each three blocks, only the first has weights
  problem.weights.add(fp4_matrix(
      WeightFormat::kMxfp4, 16, 192, [](int64_t, int64_t column) { return column / 32 % 3 == 0 ? 2 : 0; },
      [](int64_t, int64_t block) {
        return std::array<uint8_t, 3>{120, 0, 254}[block % 3];
      }));
  if (!admits(problem.op(), 1)) return;
  EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(HostMatrix(1, 192, 127 * 8)),
                       HostMatrix(1, 16, 127 * 4), 0));
}

TEST_P(LinearScales, TheGlobalScaleIsAppliedInFloat32) {
  LinearProblem problem;  // before the global scale the sum is 5.5 million, far beyond fp16
  problem.weights.add(fp4_matrix(
      WeightFormat::kNvfp4, 16, 2048, [](int64_t, int64_t) { return 7; },
      [](int64_t, int64_t) { return 0x7E; }, 1e-4F));
  if (!admits(problem.op(), 1)) return;
  EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(HostMatrix(1, 2048, 1), {.float_output = true}),
                       HostMatrix(1, 16, 550.5024F), kFloatTolerance));
}

// All weights are 1 × 64 × the global scale.
OwnedWeightMatrix uniform_matrix(int64_t rows, int64_t columns, float global_scale) {
  return fp4_matrix(
      WeightFormat::kNvfp4, rows, columns, [](int64_t, int64_t) { return 2; },
      [](int64_t, int64_t) { return 0x68; }, global_scale);
}

TEST_P(LinearScales, QueryKeyAndValueKeepTheirOwnGlobalScales) {
  LinearProblem problem;
  HostMatrix expected(1, 0);
  for (const auto& [rows, global_scale] : {std::pair{40, 3.85e-5F}, {12, 4.83e-5F}, {12, 4.83e-4F}}) {
    problem.weights.add(uniform_matrix(rows, 64, global_scale));
    expected.values.insert(expected.values.end(), rows, 64 * 64 * global_scale);
    expected.columns += rows;
  }
  if (!admits(problem.op(), 1)) return;
  EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(HostMatrix(1, 64, 1), {.float_output = true}),
                       expected, kFloatTolerance));
}

constexpr std::array kGateAndUpScales = {std::pair{3.85e-5F, 4.83e-5F}, std::pair{1e-4F, 1e-3F},
                                         std::pair{1e-3F, 1e-4F}};

TestWeights uniform_gate_up(float gate_scale, float up_scale) {
  TestWeights weights;
  weights.add(uniform_matrix(64, 64, gate_scale));
  weights.add(uniform_matrix(64, 64, up_scale));
  weights.stack.gated = true;
  return weights;
}

// What uniform_gate_up gives for an input of ones.
HostMatrix uniform_activation(double gate_scale, double up_scale) {
  const double gate = 64 * 64 * gate_scale;
  return {1, 64, static_cast<float>(gate / (1 + std::exp(-gate)) * 64 * 64 * up_scale)};
}

TEST_P(LinearScales, GateAndUpKeepTheirOwnGlobalScales) {
  for (const auto& [gate_scale, up_scale] : kGateAndUpScales) {
    const LinearProblem problem{uniform_gate_up(gate_scale, up_scale)};
    if (!admits(problem.op(), 1)) continue;
    EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(HostMatrix(1, 64, 1)),
                         uniform_activation(gate_scale, up_scale), tolerance(problem.op())));
  }
}

NYBBLE_TEST_EVERY_KERNEL(LinearScales, LinearOp);

class MoeScales : public MoeTest {
 protected:
  // A layer of one expert, which must give `expected` to within rounding in every row.
  void expect_output(const MoeProblem& problem, const HostMatrix& input, const HostMatrix& expected) {
    if (!admits(problem.op(), input.rows)) return;
    EXPECT_TRUE(is_close(MoeRunner(target(), problem).run({input, HostMatrix(input.rows, 1)}), expected,
                         tolerance(problem.op())));
  }

  // The activation is 64 × up: the gate has no weights, and a bias at which the sigmoid is 1.
  static TestWeights pass_up_through(OwnedWeightMatrix up) {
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
  static OwnedWeightMatrix ones_on_diagonal(WeightFormat format, int64_t rows, int64_t columns) {
    return fp4_matrix(
        format, rows, columns, [](int64_t row, int64_t column) { return row == column ? 2 : 0; },
        [&](int64_t, int64_t) { return format == WeightFormat::kNvfp4 ? 0x38 : 127; });
  }
};

TEST_P(MoeScales, EveryScaleByteOfTheUpProjection) {
  constexpr int64_t kWidth = 32;
  for (const Sweep& sweep : kSweeps) {
    SCOPED_TRACE(sweep.describe() + ", one for each row");
    MoeProblem problem{pass_up_through(sweep.matrix(kWidth)), {}};
    problem.down.add(ones_on_diagonal(sweep.format, sweep.columns(), kWidth));
    const HostMatrix products = sweep.products(kWidth);
    HostMatrix expected(sweep.blocks(), sweep.columns());
    for (int64_t row = 0; row < expected.rows; ++row) {
      for (int64_t column = 0; column < kWidth; ++column)
        expected.at(row, column) = 64 * products.at(row, column);
    }
    expect_output(problem, sweep.one_hot_inputs(), expected);
  }
}

TEST_P(MoeScales, EveryScaleByteOfTheDownProjection) {
  for (const Sweep& sweep : kSweeps) {
    SCOPED_TRACE(sweep.describe() + ", one for each row");
    // Input column b becomes the hot column of block b.
    const int64_t hidden = round_up(sweep.blocks(), 32);
    const uint8_t one = sweep.format == WeightFormat::kNvfp4 ? 0x38 : 127;
    MoeProblem problem{
        pass_up_through(fp4_matrix(
            sweep.format, sweep.columns(), hidden,
            [&](int64_t row, int64_t column) { return row == sweep.hot_column(column) ? 2 : 0; },
            [&](int64_t, int64_t) { return one; })),
        {}};
    problem.down.add(sweep.matrix(hidden));
    HostMatrix input(sweep.blocks(), hidden);
    for (int64_t block = 0; block < sweep.blocks(); ++block)
      input.at(block, block) = sweep.hot_value(block) / 64;
    expect_output(problem, input, sweep.products(hidden));
  }
}

TEST_P(MoeScales, GateAndUpKeepTheirOwnGlobalScales) {
  for (const auto& [gate_scale, up_scale] : kGateAndUpScales) {
    MoeProblem problem{uniform_gate_up(gate_scale, up_scale), {}};
    problem.down.add(diagonal_matrix(WeightFormat::kNvfp4, 64, 1));
    expect_output(problem, HostMatrix(1, 64, 1), uniform_activation(gate_scale, up_scale));
  }
}

NYBBLE_TEST_EVERY_KERNEL(MoeScales, MoeOp);

}  // namespace
}  // namespace nybble::test
