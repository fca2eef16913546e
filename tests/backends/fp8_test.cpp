// Layers that allow FP8 activations. A kernel that quantises is held against the reference that quantises
// alike, and any other against the exact one.
#include <cmath>

#include "nybble/core/random.h"
#include "nybble/formats/fp8_activations.h"
#include "tests/backends/scale_sweep.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

MoeProblem fp8_moe(const MoeSize& size) { return random_moe(size, kMxfp4).with(Activations::kFp8); }

// Hopper's FP8 sums keep about 14 bits. That can tip an activation to the next E4M3 value, and so move a row
// by several times the tolerance. These inputs quantise to small integers times a power of two, whose sums
// are exact. They lie a little off those values, and rows differ in size, so that quantising still has work
// to do.
MoeInputs with_exact_sums(MoeInputs inputs) {
  HostMatrix& input = inputs.input;
  for (int64_t row = 0; row < input.rows; ++row) {
    const float unit = std::ldexp(1.0F, static_cast<int>(row % 3) - 2);
    for (int64_t column = 0; column < input.columns; ++column) {
      const float whole = std::clamp(std::round(2 * input.at(row, column)), -7.0F, 7.0F);
      input.at(row, column) = round_to_bfloat16(unit * whole * (1 + (random_unit(row, column) - 0.5F) / 32));
    }
    input.at(row, row % input.columns) = 8 * unit;  // makes the row's scale a power of two
  }
  return inputs;
}

MoeInputs coarse_inputs(const MoeProblem& problem, int64_t tokens) {
  return with_exact_sums(MoeInputs::random(problem.op(), tokens));
}

class MoeFp8 : public MoeTest {
 protected:
  void SetUp() override {
    MoeTest::SetUp();
    skip_on_gpu_without(Feature::kWarpgroupMma, Feature::kFp8Mma);
  }

  void check(const MoeProblem& problem, const std::vector<int64_t>& token_counts,
             const RunOptions& options = {}) {
    expect_agreement_on(problem, coarse_inputs(problem, token_counts.back()), token_counts, options);
  }
};

// Every token uses both experts, so the counts reach each width of tile, and then several tiles.
TEST_P(MoeFp8, EveryTileWidth) {
  std::vector<int64_t> counts = {1};
  for (int64_t tokens = 5; tokens < 140; tokens += 8) counts.push_back(tokens);
  counts.insert(counts.end(), {256, 300});
  check(fp8_moe({2, 2, 256, 256}), counts);
}

TEST_P(MoeFp8, MoreExpertsThanProcessors) {
  check(generated_moe({160, 4, 160, 160}, kMxfp4).with(Activations::kFp8), {1, 8, 200});
}

TEST_P(MoeFp8, AwkwardWidths) {
  for (const auto& [hidden, width] : {std::pair{96, 160}, {160, 96}, {352, 352}, {2880, 96}, {96, 2880}}) {
    check(fp8_moe({3, 2, hidden, width}), {1, 33});
  }
}

TEST_P(MoeFp8, BiasesClampsAndStrides) {
  check(like_gpt_oss(fp8_moe({8, 3, 160, 352}), 1.5F), {1, 17, 130}, {.spacing = Spacing::kPadded});
}

// Each block of activations has its own size, which the down weights undo, so that all count alike.
TEST_P(MoeFp8, BlocksOfVeryDifferentSizes) {
  constexpr MoeSize kSize{3, 2, 128, 4 * kFp8BlockColumns + 96};
  constexpr std::array kShifts = {0, 20, 0, 7, 14};
  constexpr int64_t kZeroBlock = 2;
  const MoeProblem problem = fp8_moe(kSize);
  for (int64_t expert = 0; expert < kSize.experts; ++expert) {
    OwnedWeightMatrix& up = *problem.gate_up.storage[2 * expert + 1];
    for (int64_t index = 0; index < std::ssize(up.scales); ++index) {
      const int64_t block = index / (kSize.hidden / 32) / kFp8BlockColumns;
      up.scales[index] = static_cast<uint8_t>(block == kZeroBlock ? 0 : up.scales[index] - kShifts[block]);
      if (block == kZeroBlock) std::fill_n(&up.values[16 * index], 16, std::byte{0});
    }
    std::vector<uint8_t>& down = problem.down.storage[expert]->scales;
    for (int64_t index = 0; index < std::ssize(down); ++index) {
      down[index] = static_cast<uint8_t>(down[index] + kShifts[32 * index % kSize.width / kFp8BlockColumns]);
    }
  }
  check(problem, {1, 65});
}

TEST_P(MoeFp8, RowsOfZerosAndOfVeryDifferentSizes) {
  const MoeProblem problem = fp8_moe({4, 2, 160, 288});
  MoeInputs inputs = coarse_inputs(problem, 33);
  for (int64_t row = 0; row < inputs.input.rows; ++row) {
    for (float& value : inputs.input.row(row)) value *= std::array{0.0F, 0x1p10F, 1.0F, 0x1p-10F}[row % 4];
  }
  expect_agreement_on(problem, inputs, {1, 33});
}

TEST_P(MoeFp8, TheCallersIdsMayRepeatOrBeOutOfRange) {
  const MoeProblem problem = like_gpt_oss(fp8_moe({5, 3, 128, 160}), 1.5F);
  MoeInputs inputs = with_exact_sums(MoeInputs::chosen(problem.op(), 130));
  expect_agreement_on(problem, inputs, {1, 130});
  SCOPED_TRACE("every slot is empty");
  std::ranges::fill(inputs.expert_ids, -1);
  std::ranges::fill(inputs.input.values, NAN);
  expect_agreement_on(problem, inputs, {1, 130});
}

TEST_P(MoeFp8, AnExpertMapAndASharedExpert) {
  MoeProblem problem = like_gpt_oss(fp8_moe({5, 3, 128, 160}), 1.5F);
  problem.settings.expert_map = {-1, 3, 0, -1, 1, -1, 2, -1};
  check(problem, {1, 65});
  problem.settings.shared_expert = true;
  check(problem, {1, 130});
}

TEST_P(MoeFp8, RepeatsGiveOneResult) {
  const MoeProblem problem = generated_moe({16, 10, 128, 288}, kMxfp4).with(Activations::kFp8);
  check(problem, {33}, {.replays = 20});
}

// Sums round here, so only the whole matrix has a bound.
TEST_P(MoeFp8, OrdinaryInputs) {
  const MoeProblem problem = fp8_moe({4, 2, 256, 256});
  const MoeInputs inputs = MoeInputs::random(problem.op(), 130);
  const HostMatrix& expected = reference_result(problem, inputs);
  if (!admits(problem.op(), inputs.input.rows)) return;
  EXPECT_LE(relative_error(MoeRunner(target(), problem).run(inputs), expected), tolerance(problem.op()));
}

// Their sums round whatever the input is, so again only the whole matrix has a bound.
TEST_P(MoeFp8, Fp8Weights) {
  for (const MoeSize& size : {MoeSize{2, 2, 384, 384}, {5, 2, 416, 160}, {3, 2, 96, 352}}) {
    const MoeProblem problem = like_gpt_oss(random_moe(size, kFp8), 7).with(Activations::kFp8);
    const MoeInputs inputs = MoeInputs::random(problem.op(), 300);
    const HostMatrix& expected = reference_result(problem, inputs);
    const MoeRunner runner(target(), problem);
    for (const int64_t tokens : {9, 25, 41, 57, 73, 89, 105, 121, 300}) {
      if (!admits(problem.op(), tokens)) continue;
      EXPECT_LE(relative_error(runner.run(inputs.first_rows(tokens)), expected.first_rows(tokens)),
                tolerance(problem.op()))
          << problem.op().describe() << ", " << tokens << " tokens";
    }
  }
}

// Long rows are where short sums would lose most.
TEST_P(MoeFp8, RealShapeWithFp8Weights) {
  const MoeProblem problem = generated_moe({2, 2, 7168, 768}, kFp8).with(Activations::kFp8);
  const MoeInputs inputs = MoeInputs::random(problem.op(), 33);
  const HostMatrix& expected = reference_result(problem, inputs);
  if (!admits(problem.op(), inputs.input.rows)) return;
  EXPECT_LE(relative_error(MoeRunner(target(), problem).run(inputs), expected), tolerance(problem.op()));
}

TEST_P(MoeFp8, RealShapeOfGptOssWithFewExperts) {
  const MoeProblem problem =
      like_gpt_oss(generated_moe({3, 2, 2880, 2880}, kMxfp4), 7).with(Activations::kFp8);
  const std::vector<int64_t> sample = {0, 1, 77, 200, 399};
  const MoeInputs inputs = coarse_inputs(problem, sample.back() + 1);
  const HostMatrix& expected = reference_result(problem, inputs.select_rows(sample));
  if (!admits(problem.op(), inputs.input.rows)) return;
  const HostMatrix output = MoeRunner(target(), problem).run(inputs);
  EXPECT_TRUE(is_close(output.select_rows(sample), expected, tolerance(problem.op()))) << "sampled rows";
  EXPECT_TRUE(std::ranges::all_of(output.values, [](float value) { return std::isfinite(value); }))
      << "some outputs are unwritten or not finite";
}

NYBBLE_TEST_ON_BACKENDS(MoeFp8, MoeOp, Backend::kCuda);

class LinearFp8 : public LinearTest {
 protected:
  void SetUp() override {
    LinearTest::SetUp();
    skip_on_gpu_without(Feature::kWarpgroupMma, Feature::kFp8Mma);
  }
};

TEST_P(LinearFp8, EveryTokenCount) {
  expect_agreement({random_weights({kFp8, 1, 512, 512}, 1), {}, Activations::kFp8},
                   {kTokenCounts.begin(), kTokenCounts.end()});
}

// Under one scale for a whole token, the last group's values would underflow.
TEST_P(LinearFp8, EachGroupHasItsOwnScale) {
  const LinearProblem problem{random_weights({kFp8, 1, 3 * 256, 160}, 4), {}, Activations::kFp8, 3};
  HostMatrix input = random_matrix(300, problem.op().input_columns(), 5);
  for (int64_t token = 0; token < input.rows; ++token) {
    for (float& value : input.row(token).last(160)) value *= 0x1p-20F;
  }
  for (float& scale : std::span(problem.weights.storage.front()->fp8_scales).last(4)) scale *= 0x1p20F;
  expect_agreement_on(problem, input, {1, 33, 300}, {.spacing = Spacing::kPadded});
}

TEST_P(LinearFp8, AwkwardShapesAndOutputs) {
  expect_agreement({random_weights({kFp8, 1, 16, 8352}, 1), {}, Activations::kFp8}, {1, 9});
  for (const int64_t columns : {32, 160, 352, 2880}) {
    const LinearProblem joined{
        random_weights({kFp8, 1, 0, columns}, 2, {144, 16, 27}).with_bias(), {}, Activations::kFp8};
    expect_agreement(joined, {1, 33}, {.spacing = Spacing::kPadded});
    expect_agreement(joined, {130}, {.float_output = true});
    expect_agreement(
        {random_weights({kFp8, 1, 2 * 136, columns, true}, 3).with_bias(), {}, Activations::kFp8}, {1, 130});
  }
}

NYBBLE_TEST_ON_BACKENDS(LinearFp8, LinearOp, Backend::kCuda);

class MoeFp8ByHand : public MoeFp8 {
 protected:
  void expect_solution(const SolvedMoe& solved, double allowed_error) {
    const MoeProblem problem = solved.problem.with(Activations::kFp8);
    if (!admits(problem.op(), solved.input.rows)) return;
    const HostMatrix output =
        MoeRunner(target(), problem).run({solved.input, HostMatrix(solved.input.rows, 1)});
    EXPECT_TRUE(is_close(output, solved.expected, allowed_error));
  }
};

// Every row of weights holds all the sweep's bytes. One product is not zero, so no sum rounds.
TEST_P(MoeFp8ByHand, EveryScaleByteIsExactUpToTheWidestSpan) {
  constexpr float kHot = 0.75F;
  for (const Sweep& sweep : {Sweep{kMxfp4, 110, 127, kHot}, Sweep{kMxfp4, 108, 108 + kWidestFp8Span, kHot},
                             Sweep{kMxfp4, 130, 130 + kWidestFp8Span, kHot}}) {
    SCOPED_TRACE(concat(sweep.describe(), ", one for each row"));
    expect_solution(sweep_down_projection(sweep), 0);
    // A row of the up product's results has several sizes, which E4M3 must round.
    const SolvedMoe up = sweep_up_projection(sweep);
    expect_agreement_on(up.problem.with(Activations::kFp8), {up.input, HostMatrix(up.input.rows, 1)},
                        {up.input.rows});
  }
}

TEST_P(MoeFp8ByHand, RoundsTheInputAndThenTheActivation) {
  const auto one_then_one_and_a_half = [](int64_t row, int64_t column) {
    return row != column ? 0 : row == 0 ? 2 : 3;
  };
  MoeProblem problem{pass_up_through(fp4_matrix(kMxfp4, 32, 32, one_then_one_and_a_half,
                                                [](int64_t, int64_t) { return 127; })),
                     {}};
  problem.down.add(diagonal_matrix(kMxfp4, 32, 1));
  // Column 0 makes both scales powers of two. Elsewhere 1.09375 becomes 1.125, and then 64 · 1.5 · 1.125 is
  // 108, a tie between 104 and 112. Rounding only the activation would give 104.
  HostMatrix input(1, 32, 1.09375F);
  HostMatrix answer(1, 32, quantizes_activations(problem.with(Activations::kFp8).op()) ? 112 : 105);
  input.at(0, 0) = 4;
  answer.at(0, 0) = 256;
  expect_solution({problem, input, answer}, 0);
}

TEST_P(MoeFp8ByHand, ABadRowIsNotFiniteAndHarmsNoOther) {
  const MoeProblem problem = fp8_moe({4, 2, 160, 160});
  const MoeRunner runner(target(), problem);
  for (const int64_t tokens : {7, 65}) {
    if (!admits(problem.op(), tokens)) continue;
    MoeInputs inputs = MoeInputs::random(problem.op(), tokens);
    const HostMatrix clean = runner.run(inputs);
    inputs.input.at(0, 159) = NAN;
    inputs.input.at(1, 5) = -INFINITY;
    std::ranges::fill(inputs.input.row(2), NAN);
    HostMatrix output = runner.run(inputs);
    const std::vector<int64_t> others = index_range(3, tokens - 3);
    EXPECT_TRUE(is_close(output.select_rows(others), clean.select_rows(others), 0)) << tokens << " tokens";
    for (int64_t row = 0; row < 3; ++row) {
      EXPECT_TRUE(std::ranges::none_of(output.row(row), [](float value) { return std::isfinite(value); }))
          << "row " << row << " of " << tokens << " starts with " << output.at(row, 0);
    }
  }
}

NYBBLE_TEST_ON_BACKENDS(MoeFp8ByHand, MoeOp, Backend::kReference, Backend::kCuda);

}  // namespace
}  // namespace nybble::test
