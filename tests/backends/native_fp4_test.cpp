// Layers packed for native FP4. A kernel that quantises is held against the reference that quantises alike,
// and any other against the exact one. Hopper runs these on twins of the products, as an rtx-5090 or a b200.
#include <cmath>

#include "tests/backends/scale_sweep.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

Activations native() {
  if (why_unavailable(Backend::kCuda)) return Activations::kNativeFp4;
  return as_taken_by(shared_device(Backend::kCuda).description(), Activations::kNativeFp4);
}

template <class Base>
class Native : public Base {
 protected:
  void SetUp() override {
    Base::SetUp();
    this->skip_on_gpu_without(Feature::kBlockScaledMma, Feature::kTensorMemoryMma);
  }
};

// Each matrix has an input scale of its own, and none is a power of two.
TestWeights calibrated(TestWeights weights) {
  float scale = 0.01F;
  for (WeightMatrix& matrix : weights.stack.matrices) matrix.input_scale = scale += 0.001F;
  return weights;
}

LinearProblem native_linear(TestWeights weights) { return {calibrated(std::move(weights)), {}, native()}; }

MoeProblem native_moe(const MoeSize& size, WeightFormat format) {
  MoeProblem problem = random_moe(size, format).with(native());
  problem.gate_up = calibrated(problem.gate_up);
  problem.down = calibrated(problem.down);
  return problem;
}

using LinearNative = Native<LinearTest>;

TEST_P(LinearNative, EveryTokenCount) {
  for (const WeightFormat format : kFp4Formats) {
    expect_agreement(native_linear(random_weights({format, 1, 256, 512}, 1)),
                     {kTokenCounts.begin(), kTokenCounts.end()});
  }
}

TEST_P(LinearNative, AwkwardShapesAndOutputs) {
  for (const WeightFormat format : kFp4Formats) {
    for (const int64_t columns : {block_size(format), 96, 160, 352, 2880}) {
      const LinearProblem joined =
          native_linear(random_weights({format, 1, 0, columns}, 2, {140, 10, 27}).with_bias());
      expect_agreement(joined, {1, 17}, {.spacing = Spacing::kPadded});
      expect_agreement(joined, {65}, {.float_output = true});
      expect_agreement(native_linear(random_weights({format, 1, 2 * 131, columns, true}, 3).with_bias()),
                       {1, 65});
    }
  }
}

TEST_P(LinearNative, Groups) {
  for (const WeightFormat format : kFp4Formats) {
    LinearProblem problem = native_linear(random_weights({format, 1, 3 * 128, 160}, 5));
    problem.groups = 3;
    expect_agreement(problem, {1, 17, 130}, {.spacing = Spacing::kPadded});
  }
}

TEST_P(LinearNative, GeneratedWeights) {
  for (const WeightFormat format : kFp4Formats) {
    expect_agreement(native_linear(generated_weights({format, 1, 200, 416}, 4)), {1, 33});
  }
}

NYBBLE_TEST_ON_BACKENDS(LinearNative, LinearOp, Backend::kCuda);

using LinearNativeByHand = Native<LinearTest>;

// One value in a block, of 6 times a power of two, is exact in NVFP4 and in MXFP8.
TEST_P(LinearNativeByHand, EveryScaleByteIsExact) {
  constexpr int64_t kRows = 32;
  for (const Sweep& sweep :
       {Sweep{kNvfp4, 0, 126, 0.75F}, Sweep{kNvfp4, 128, 254, 0.75F}, Sweep{kMxfp4, 20, 230, 0.75F}}) {
    LinearProblem problem{{}, {}, native()};
    problem.weights.add(sweep.matrix(kRows));
    problem.weights.stack.matrices.front().input_scale = 0.5F;
    if (!admits(problem.op(), sweep.blocks())) continue;
    const HostMatrix output =
        LinearRunner(target(), problem).run(sweep.one_hot_inputs(), {.float_output = true});
    EXPECT_TRUE(is_close(output, sweep.products(kRows), 0)) << sweep.describe();
  }
}

TEST_P(LinearNativeByHand, RoundsTheInputInBlocks) {
  for (const WeightFormat format : kFp4Formats) {
    LinearProblem problem{{}, {}, native()};
    problem.weights.add(diagonal_matrix(format, 64, 1));
    problem.weights.stack.matrices.front().input_scale = 0.25F;
    if (!admits(problem.op(), 1)) continue;
    // Column 0 gives the first NVFP4 block steps of 2, under which 5.125 / 2 is nearest to 3. The others'
    // scale is the E4M3 value nearest to 5.125 / 6 / 0.25, which is 3.5, and they take the code 6. MXFP8
    // rounds 5.125 to 5.
    HostMatrix input(1, 64, 5.125F);
    HostMatrix answer = input;
    if (quantizes_activations(problem.op())) {
      std::ranges::fill(answer.values, format == kNvfp4 ? 6 * 3.5F * 0.25F : 5);
      if (format == kNvfp4) std::fill_n(answer.values.begin(), 16, 6);
    }
    input.at(0, 0) = answer.at(0, 0) = 12;
    EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(input), answer, 0)) << name_of(format);
  }
}

NYBBLE_TEST_ON_BACKENDS(LinearNativeByHand, LinearOp, Backend::kReference, Backend::kCuda);

using MoeNative = Native<MoeTest>;

TEST_P(MoeNative, EveryTokenCount) {
  for (const WeightFormat format : kFp4Formats) {
    expect_agreement(native_moe({4, 2, 256, 128}, format), {kTokenCounts.begin(), kTokenCounts.end()});
  }
}

TEST_P(MoeNative, AwkwardWidthsWithEitherActivation) {
  for (const WeightFormat format : kFp4Formats) {
    for (const auto& [hidden, width] : {std::pair{96, 160}, {352, 96}, {2880, 32}}) {
      const MoeProblem problem = native_moe({3, 2, hidden, width}, format);
      expect_agreement(problem, {1, 33});
      expect_agreement(like_gpt_oss(problem, 1.5F), {1, 33}, {.spacing = Spacing::kPadded});
    }
  }
}

TEST_P(MoeNative, TheTwoProductsMayDifferInFormat) {
  constexpr MoeSize kSize{4, 2, 160, 96};
  MoeProblem problem = native_moe(kSize, kNvfp4);
  problem.down = random_weights(kSize.down(kMxfp4), 5);
  problem.gate_up.with_bias();
  expect_agreement(problem, {1, 65});
}

TEST_P(MoeNative, EmptySlotsAnExpertMapAndASharedExpert) {
  MoeProblem problem = native_moe({5, 3, 128, 160}, kNvfp4);
  expect_agreement_on(problem, MoeInputs::chosen(problem.op(), 130), {1, 130});
  problem.settings.expert_map = {-1, 3, 0, -1, 1, -1, 2, -1};
  problem.settings.shared_expert = true;
  expect_agreement(problem, {1, 130}, {.replays = 5});
}

// Experts' scales start on multiples of 128 rows, which their codes do not.
TEST_P(MoeNative, CrowdedExpertsBesideEmptyOnes) {
  for (const WeightFormat format : kFp4Formats) {
    const MoeProblem problem = native_moe({6, 2, 96, 160}, format);
    MoeInputs inputs = MoeInputs::chosen(problem.op(), 150);
    inputs.logits = random_matrix(150, 2, 1);
    for (size_t index = 0; index < inputs.expert_ids.size(); ++index)
      inputs.expert_ids[index] = index % 2 == 0 ? 1 : index < 20 ? 3 : 5;
    expect_agreement_on(problem, inputs, {150});
    std::ranges::fill(inputs.expert_ids, -1);
    expect_agreement_on(problem, inputs, {150});
  }
}

TEST_P(MoeNative, ARowWithNanIsNanAndHarmsNoOther) {
  constexpr int64_t kTokens = 33;
  for (const WeightFormat format : kFp4Formats) {
    const MoeProblem problem = native_moe({4, 2, 160, 160}, format);
    if (!admits(problem.op(), kTokens)) continue;
    const MoeRunner runner(target(), problem);
    MoeInputs inputs = MoeInputs::random(problem.op(), kTokens);
    const HostMatrix clean = runner.run(inputs);
    inputs.input.at(0, 159) = NAN;
    HostMatrix output = runner.run(inputs);
    const std::vector<int64_t> others = index_range(1, kTokens - 1);
    EXPECT_TRUE(is_close(output.select_rows(others), clean.select_rows(others), 0)) << name_of(format);
    EXPECT_TRUE(std::ranges::all_of(output.row(0), [](float value) { return std::isnan(value); }));
  }
}

NYBBLE_TEST_ON_BACKENDS(MoeNative, MoeOp, Backend::kCuda);

}  // namespace
}  // namespace nybble::test
