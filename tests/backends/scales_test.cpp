// Scales at the edges of their formats. Mistakes here give fluent, wrong text, and random weights miss them.
#include <cmath>

#include "tests/backends/scale_sweep.h"

namespace nybble::test {
namespace {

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
};

TEST_P(MoeScales, EveryScaleByteOfTheUpProjection) {
  for (const Sweep& sweep : kSweeps) {
    SCOPED_TRACE(sweep.describe() + ", one for each row");
    const auto [problem, input, expected] = sweep_up_projection(sweep);
    expect_output(problem, input, expected);
  }
}

TEST_P(MoeScales, EveryScaleByteOfTheDownProjection) {
  for (const Sweep& sweep : kSweeps) {
    SCOPED_TRACE(sweep.describe() + ", one for each row");
    const auto [problem, input, expected] = sweep_down_projection(sweep);
    expect_output(problem, input, expected);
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
