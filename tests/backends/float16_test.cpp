// Linear and MoE kernels on fp16 activations. The tolerance leaves no room for a step in bf16.
#include "nybble/core/random.h"
#include "tests/backends/scale_sweep.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

constexpr int kWidestFastSpan = 24;  // of MXFP4 scale bytes; past it, CUDA kernels take another way
constexpr RunOptions kDense{.float16 = true};
constexpr RunOptions kPadded{.spacing = Spacing::kPadded, .float16 = true};

// Roughly normal values that use all of fp16's bits.
HostMatrix float16_matrix(int64_t rows, int64_t columns) {
  HostMatrix matrix = random_matrix(rows, columns, 31);
  for (size_t index = 0; index < matrix.values.size(); ++index) {
    matrix.values[index] =
        Float16::decode(Float16::encode(matrix.values[index] * (1 + random_unit(32, index) / 64)));
  }
  return matrix;
}

class LinearFloat16 : public LinearTest {
 protected:
  void check(const LinearProblem& problem, const std::vector<int64_t>& token_counts,
             const RunOptions& options = kDense) {
    expect_agreement_on(problem, float16_matrix(token_counts.back(), problem.op().weight.columns),
                        token_counts, options);
  }
};

TEST_P(LinearFloat16, TokenCounts) {
  for (const WeightFormat format : kFp4Formats)
    check({random_weights({format, 1, 256, 512}, 1)}, {1, 8, 17, 65, 300});
}

TEST_P(LinearFloat16, AwkwardShapes) {
  for (const WeightFormat format : kFp4Formats) {
    check({random_weights({format, 1, 259, 160}, 2)}, {1, 33});
    check({random_weights({format, 1, 2 * 100, 2880, true}, 3)}, {1, 33});
  }
  check({random_weights({kNvfp4, 1, 64, 176}, 4)}, {1, 33});
}

TEST_P(LinearFloat16, BiasGateStridesAndFloatOutput) {
  for (const WeightFormat format : kFp4Formats) {
    for (const bool gated : {false, true}) {
      const LinearProblem problem{random_weights({format, 1, 144, 160, gated}, 5).with_bias(),
                                  GatedActivation::gpt_oss(1.5F)};
      check(problem, {1, 130}, kPadded);
      check(problem, {7}, {.spacing = Spacing::kPadded, .float_output = true, .float16 = true});
    }
  }
}

NYBBLE_TEST_ON_BACKENDS(LinearFloat16, LinearOp, Backend::kCuda);

using LinearFloat16ByHand = LinearTest;

TEST_P(LinearFloat16ByHand, EveryScaleByteIsExact) {
  constexpr float kHot = 1 + 0x1p-10F;  // which bf16 would round
  for (const Sweep& sweep :
       {Sweep{kNvfp4, 0x00, 0x7E, kHot}, Sweep{kNvfp4, 0x80, 0xFE, kHot},
        Sweep{kMxfp4, 110, 110 + kWidestFastSpan, kHot}, Sweep{kMxfp4, 2, 2 + kWidestFastSpan, kHot},
        Sweep{kMxfp4, 254 - kWidestFastSpan, 254, kHot}, Sweep{kMxfp4, 110, 111 + kWidestFastSpan, kHot},
        Sweep{kMxfp4, 16, 254, kHot}}) {
    LinearProblem problem;
    problem.weights.add(sweep.matrix(32));
    if (!admits(problem.op(), sweep.blocks())) continue;
    const HostMatrix output =
        LinearRunner(target(), problem).run(sweep.one_hot_inputs(), {.float_output = true, .float16 = true});
    EXPECT_TRUE(is_close(output, sweep.products(32), 0)) << sweep.describe() << ", one for each row";
  }
}

TEST_P(LinearFloat16ByHand, ZeroBlocksMayHaveAnyLowerScale) {
  LinearProblem problem;  // of each three blocks, only the first has weights
  problem.weights.add(fp4_matrix(
      kMxfp4, 16, 192, [](int64_t, int64_t column) { return column / 32 % 3 == 0 ? 2 : 0; },
      [](int64_t, int64_t block) {
        return std::array<uint8_t, 3>{120, 0, 90}[block % 3];
      }));
  if (!admits(problem.op(), 1)) return;
  EXPECT_TRUE(
      is_close(LinearRunner(target(), problem).run(HostMatrix(1, 192, 6), kDense), HostMatrix(1, 16, 3), 0));
}

TEST_P(LinearFloat16ByHand, TheGlobalScaleIsAppliedBeforeNarrowing) {
  LinearProblem problem;  // before the global scale the sum is 5.5 million, far beyond fp16
  problem.weights.add(fp4_matrix(
      kNvfp4, 16, 2048, [](int64_t, int64_t) { return 7; }, [](int64_t, int64_t) { return 0x7E; }, 1e-4F));
  if (!admits(problem.op(), 1)) return;
  EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(HostMatrix(1, 2048, 1), kDense),
                       HostMatrix(1, 16, 550.5F), kFloatTolerance));
}

NYBBLE_TEST_ON_BACKENDS(LinearFloat16ByHand, LinearOp, Backend::kReference, Backend::kCuda);

class MoeFloat16 : public MoeTest {
 protected:
  void check(const MoeProblem& problem, const std::vector<int64_t>& token_counts,
             const RunOptions& options = kDense) {
    MoeInputs inputs = MoeInputs::random(problem.op(), token_counts.back());
    inputs.input = float16_matrix(inputs.input.rows, inputs.input.columns);
    expect_agreement_on(problem, inputs, token_counts, options);
  }
};

TEST_P(MoeFloat16, TokenCounts) {
  for (const WeightFormat format : kFp4Formats)
    check(random_moe({4, 2, 256, 128}, format), {1, 8, 33, 130, 300});
}

TEST_P(MoeFloat16, AwkwardWidths) {
  for (const WeightFormat format : kFp4Formats) {
    for (const auto& [hidden, width] : {std::pair{352, 160}, {96, 2880}}) {
      check(random_moe({3, 2, hidden, width}, format), {1, 17});
    }
  }
  check(random_moe({3, 2, 176, 112}, kNvfp4), {1, 17});
}

TEST_P(MoeFloat16, BiasesClampsStridesAndASharedExpert) {
  for (const WeightFormat format : kFp4Formats) {
    MoeProblem problem = like_gpt_oss(random_moe({8, 3, 160, 96}, format), 1.5F);
    problem.settings.shared_expert = format == kMxfp4;
    check(problem, {1, 65}, kPadded);
  }
}

TEST_P(MoeFloat16, TheCallersIds) {
  const MoeProblem problem = like_gpt_oss(generated_moe({5, 3, 128, 96}, kNvfp4), 1.5F);
  MoeInputs inputs = MoeInputs::chosen(problem.op(), 33);
  inputs.input = float16_matrix(inputs.input.rows, inputs.input.columns);
  expect_agreement_on(problem, inputs, {1, 33}, kDense);
}

NYBBLE_TEST_ON_BACKENDS(MoeFloat16, MoeOp, Backend::kCuda);

using MoeFloat16ByHand = MoeTest;

TEST_P(MoeFloat16ByHand, EveryScaleByteIsExact) {
  constexpr float kHot = 0.75F;  // with which fp16 holds every activation and result
  for (const Sweep& sweep : {Sweep{kNvfp4, 0x00, 0x7E, kHot}, Sweep{kMxfp4, 110, 110 + kWidestFastSpan, kHot},
                             Sweep{kMxfp4, 109, 110 + kWidestFastSpan, kHot}}) {
    for (const bool up : {true, false}) {
      const auto [problem, input, expected] = up ? sweep_up_projection(sweep) : sweep_down_projection(sweep);
      if (!admits(problem.op(), input.rows)) continue;
      EXPECT_TRUE(
          is_close(MoeRunner(target(), problem).run({input, HostMatrix(input.rows, 1)}, kDense), expected, 0))
          << sweep.describe() << (up ? " of up" : " of down") << ", one for each row";
    }
  }
}

NYBBLE_TEST_ON_BACKENDS(MoeFloat16ByHand, MoeOp, Backend::kReference, Backend::kCuda);

}  // namespace
}  // namespace nybble::test
