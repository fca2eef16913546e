#include <cmath>

#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

using Moe = MoeTest;

// An odd number of bf16 experts leaves the direct kernel the least room to spare in 64 KiB of shared memory.
TEST_P(Moe, SlotsThatFillSharedMemory) {
  for (const int top_k : {1, 3, 5})
    expect_agreement(random_moe({6, top_k, 32, 1024}, WeightFormat::kBFloat16), {1});
}

TEST_P(Moe, EveryTokenCount) {
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement(random_moe({16, 4, 256, 128}, format), {kTokenCounts.begin(), kTokenCounts.end()});
  }
}

// Every token uses both experts, so the counts reach each width that a kernel may have code for.
TEST_P(Moe, LargeSweepOfTokensPerExpert) {
  std::vector<int64_t> counts;
  for (int64_t tokens = 5; tokens < 140; tokens += 8) counts.push_back(tokens);
  for (const WeightFormat format : kResidentFormats)
    expect_agreement(random_moe({2, 2, 768, 320}, format), counts);
}

TEST_P(Moe, MoreTokensThanOnePassTakes) {
  expect_agreement(random_moe({8, 2, 128, 64}, WeightFormat::kNvfp4), {513, 1100});
}

TEST_P(Moe, BiasesClampsAndStrides) {
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement(like_gpt_oss(random_moe({8, 3, 160, 96}, format), 1.5F), {1, 7, 17, 130},
                     {.spacing = Spacing::kPadded});
  }
}

TEST_P(Moe, AwkwardWidths) {
  for (const WeightFormat format : kResidentFormats) {
    for (const auto& [hidden, width] :
         {std::pair{352, 160}, {160, 672}, {2880, 64}, {96, 2880}, {672, 352}}) {
      expect_agreement(random_moe({4, 2, hidden, width}, format), {1, 9, 33});
    }
  }
  expect_agreement(random_moe({4, 2, 176, 48}, WeightFormat::kNvfp4), {1, 9, 33});
  expect_agreement(random_moe({4, 2, 136, 232}, WeightFormat::kBFloat16), {1, 9, 33});
}

TEST_P(Moe, ExpertCountsAndTopK) {
  for (const auto& [experts, top_k] :
       {std::pair{4, 1}, {4, 4}, {5, 2}, {32, 4}, {40, 5}, {64, 8}, {129, 7}, {256, 6}, {512, 10}}) {
    MoeProblem problem = generated_moe({experts, top_k, 128, 64}, WeightFormat::kNvfp4);
    for (const bool renormalize : {true, false}) {
      problem.settings.renormalize = renormalize;
      expect_agreement(problem, {1, 2, 8, 16, 65});
    }
  }
}

// A warp may then take several strips in turn, of different experts, each longer than its ring of stages.
TEST_P(Moe, MoreStripsThanWarps) {
  for (const WeightFormat format : kResidentFormats)
    expect_agreement(generated_moe({48, 6, 1120, 608}, format), {3, 13});
}

// A multiprocessor's share of either product is then several strips, of two experts or two tokens, and more
// than its shared memory holds.
TEST_P(Moe, LargeExpertsForTheFewestTokens) {
  for (const WeightFormat format : kResidentFormats)
    expect_agreement(like_gpt_oss(generated_moe({5, 3, 2144, 1312}, format), 1.5F), {1, 2, 3, 4});
}

TEST_P(Moe, GateUpAndDownInDifferentFormats) {
  constexpr MoeSize kSize{6, 2, 160, 96};
  for (const WeightFormat first : kResidentFormats) {
    for (const WeightFormat second : kResidentFormats) {
      if (first == second) continue;
      expect_agreement(
          {random_weights(kSize.gate_up(first), 1), random_weights(kSize.down(second), 2), {kSize.top_k}},
          {1, 8, 65});
    }
  }
}

TEST_P(Moe, GeneratedWeights) {
  for (const WeightFormat format : kResidentFormats)
    expect_agreement(generated_moe({6, 2, 160, 96}, format), {1, 33});
}

TEST_P(Moe, EveryTokenPicksTheSameExperts) {
  const MoeProblem problem = random_moe({32, 4, 128, 64}, WeightFormat::kMxfp4);
  MoeInputs inputs = MoeInputs::random(problem.op(), 300);
  for (int64_t token = 0; token < 300; ++token) {
    for (const int64_t expert : {3, 4, 17, 31}) inputs.logits.at(token, expert) += 16;
  }
  expect_agreement_on(problem, inputs, {2, 8, 9, 16, 17, 130, 300});
}

TEST_P(Moe, TiedAndExtremeLogits) {
  MoeProblem problem = random_moe({70, 6, 128, 64}, WeightFormat::kNvfp4);
  MoeInputs inputs = MoeInputs::random(problem.op(), 33);
  for (float& logit : inputs.logits.values) logit = std::round(logit);
  std::ranges::fill(inputs.logits.row(0), 0.5F);
  for (float& logit : inputs.logits.row(1)) logit = std::copysign(0.0F, logit);  // -0 ties with +0
  for (float& logit : inputs.logits.row(2)) logit += 1000;
  for (float& logit : inputs.logits.row(3)) logit -= 1000;
  std::ranges::fill(inputs.logits.row(4).first(67), -INFINITY);  // fewer finite logits than top_k
  for (const bool renormalize : {true, false}) {
    problem.settings.renormalize = renormalize;
    expect_agreement_on(problem, inputs, {1, 8, 33});
  }
}

TEST_P(Moe, ABadRowHarmsNoOther) {
  const MoeProblem problem = random_moe({16, 4, 128, 64}, WeightFormat::kMxfp4);
  const MoeRunner runner(target(), problem);
  for (const int64_t tokens : {7, 65}) {
    if (!admits(problem.op(), tokens)) continue;
    MoeInputs inputs = MoeInputs::random(problem.op(), tokens);
    const HostMatrix clean = runner.run(inputs);
    std::ranges::fill(inputs.logits.row(0), NAN);
    std::ranges::fill(inputs.logits.row(1), INFINITY);
    std::ranges::fill(inputs.logits.row(2), -INFINITY);
    std::ranges::fill(inputs.input.row(3), NAN);
    const std::vector<int64_t> others = index_range(4, tokens - 4);
    EXPECT_TRUE(is_close(runner.run(inputs).select_rows(others), clean.select_rows(others), 0))
        << tokens << " tokens";
  }
}

TEST_P(Moe, LargeNumberOfRepeatsAtTop10GivesOneResult) {
  expect_agreement(random_moe({64, 10, 128, 64}, WeightFormat::kNvfp4), {1, 33}, {.replays = 100});
}

// Fills the rows of `view` with those of `pattern`, over and over.
void upload_repeated(Device& device, const MatrixView& view, const HostMatrix& pattern) {
  const std::vector<std::byte> bytes = encode(pattern, view.dtype);
  for (int64_t first = 0; first < view.rows; first += pattern.rows) {
    const int64_t rows = std::min(pattern.rows, view.rows - first);
    device.upload(view.slice_rows(first, rows).data, bytes.data(), rows * view.columns * size_of(view.dtype));
  }
}

TEST_P(Moe, LargeBatchWhoseOffsetsPass2To31) {
  if (backend() != Backend::kCuda) GTEST_SKIP() << "this takes gigabytes, so it runs only on a GPU";
  constexpr int64_t kTokens = 87382;
  constexpr int64_t kPeriod = 61;
  const MoeProblem problem = random_moe({8, 6, 4096, 64}, WeightFormat::kMxfp4);
  const MoeOp op = problem.op();
  if (!admits(op, kTokens)) return;
  Device& device = target().device();
  const int64_t matrix_bytes = kTokens * op.hidden() * size_of(DType::kBFloat16);
  const int64_t workspace_bytes = assess(*target().kernel, op, kTokens, device.description()).workspace_bytes;
  if (device.free_memory() < workspace_bytes + 3 * matrix_bytes)
    GTEST_SKIP() << "the GPU has too little memory";

  Arena arena(device, 3 * matrix_bytes, "a large batch");
  const auto take = [&](DType dtype, int64_t columns) {
    return MatrixView::dense(arena.take(kTokens * columns * size_of(dtype)), dtype, kTokens, columns);
  };
  const MoeRunner runner(target(), problem);
  const MoeOp::Arguments arguments =
      runner.arguments(take(DType::kBFloat16, op.hidden()), {take(DType::kFloat32, op.experts())},
                       take(DType::kBFloat16, op.hidden()));
  const MoeInputs pattern = MoeInputs::random(op, kPeriod);
  upload_repeated(device, arguments.input, pattern.input);
  upload_repeated(device, arguments.router.values, pattern.logits);
  const GuardedWorkspace workspace(device, workspace_bytes);
  target().kernel->launch(op, arguments, workspace.context());
  workspace.expect_intact_guards();

  const HostMatrix& expected =
      shared_result([&] { return MoeRunner(reference_target<MoeOp>(), problem).run(pattern); });
  for (const int64_t first : {int64_t{0}, kTokens / 2, kTokens - kPeriod}) {
    const MatrixView rows = arguments.output.slice_rows(first, kPeriod);
    std::vector<std::byte> bytes(kPeriod * op.hidden() * size_of(rows.dtype));
    device.download(bytes.data(), rows.data, std::ssize(bytes));
    std::vector<int64_t> sources = index_range(first, kPeriod);
    for (int64_t& source : sources) source %= kPeriod;
    EXPECT_TRUE(is_close(decode(bytes.data(), rows), expected.select_rows(sources), tolerance(op)))
        << "from row " << first;
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Moe, MoeOp);

// Expert e has gate 3x, up -3x and down factors[e]·h + e, so the whole layer can be worked out on paper.
class MoeByHand : public MoeTest {
 protected:
  static constexpr int64_t kWidth = 32;
  static constexpr std::array kFactors = {1.0F, 2.0F, 4.0F, 6.0F};

  static MoeProblem diagonal_experts(WeightFormat format, bool renormalize, GatedActivation activation) {
    MoeProblem problem{.settings = {.top_k = 2, .renormalize = renormalize, .activation = activation}};
    for (size_t expert = 0; expert < kFactors.size(); ++expert) {
      problem.gate_up.add(diagonal_matrix(format, kWidth, 3));
      problem.gate_up.add(diagonal_matrix(format, kWidth, -3));
      problem.down.add(diagonal_matrix(format, kWidth, kFactors[expert]));
      problem.down.stack.bias.insert(problem.down.stack.bias.end(), kWidth, static_cast<float>(expert));
    }
    problem.gate_up.stack.gated = true;
    problem.gate_up.stack.experts = problem.down.stack.experts = kFactors.size();
    return problem;
  }

  void expect_output(const MoeProblem& problem, float input, const std::vector<float>& logits, double answer,
                     const std::vector<int32_t>& expert_ids = {}) {
    if (!admits(problem.op(), 1)) return;
    MoeInputs inputs{HostMatrix(1, kWidth, input), HostMatrix(1, std::ssize(logits)), expert_ids};
    inputs.logits.values = logits;
    EXPECT_TRUE(is_close(MoeRunner(target(), problem).run(inputs),
                         HostMatrix(1, kWidth, static_cast<float>(answer)), tolerance(problem.op())))
        << problem.op().describe() << ", input " << input;
  }
};

TEST_P(MoeByHand, WeighsTheTopExpertsAndBreaksTiesDownward) {
  const double hidden = 3 / (1 + std::exp(-3.0)) * -3;
  const double sum = std::exp(2.0) * (6 * hidden + 3) + std::exp(1.0) * (2 * hidden + 1);  // experts 3 and 1
  const double chosen = std::exp(2.0) + std::exp(1.0);
  expect_output(diagonal_experts(WeightFormat::kNvfp4, true, {}), 1, {0, 1, 1, 2}, sum / chosen);
  expect_output(diagonal_experts(WeightFormat::kNvfp4, false, {}), 1, {0, 1, 1, 2},
                sum / (chosen + std::exp(1.0) + 1));
}

TEST_P(MoeByHand, ClampsGateAndUpAtThirty) {
  for (const WeightFormat format : kResidentFormats) {
    // Experts 0 and 1 have half the weight each: 1.5·h + 0.5.
    expect_output(diagonal_experts(format, true, {.limit = 10}), 10, {0, 0, 0, 0},
                  1.5 * 10 / (1 + std::exp(-10.0)) * -10 + 0.5);
    expect_output(diagonal_experts(format, true, GatedActivation::gpt_oss(7)), 10, {0, 0, 0, 0},
                  1.5 * 7 / (1 + std::exp(-1.702 * 7)) * (-7 + 1) + 0.5);
    MoeProblem unbiased = diagonal_experts(format, true, {.limit = 10});
    unbiased.down.stack.bias.clear();
    expect_output(unbiased, -10, {0, 0, 0, 0}, 1.5 * -30 / (1 + std::exp(30.0)) * 10);
  }
}

NYBBLE_TEST_EVERY_KERNEL(MoeByHand, MoeOp);

// Gate and up, at ±30, are clamped to ±8, and there is no bias: expert e gives factors[e]·h.
class MoeRoutingByHand : public MoeByHand {
 protected:
  MoeRoutingByHand() { problem_.down.stack.bias.clear(); }

  void expect_factor(const std::vector<float>& logits, double factor,
                     const std::vector<int32_t>& expert_ids = {}) {
    expect_output(problem_, 10, logits, factor * 8 / (1 + std::exp(-8.0)) * -8, expert_ids);
  }

  MoeProblem problem_ = diagonal_experts(WeightFormat::kNvfp4, true, {.limit = 8});
};

TEST_P(MoeRoutingByHand, TheBiasChoosesButDoesNotWeigh) {
  const std::vector<float> logits = {-4, 1, 1, 2};
  problem_.settings.routing_scale = 1.5F;
  for (const RouterScore score : {RouterScore::kSigmoid, RouterScore::kSqrtSoftplus}) {
    const auto of = [&](double logit) {
      return score == RouterScore::kSigmoid ? 1 / (1 + std::exp(-logit))
                                            : std::sqrt(std::log(1 + std::exp(logit)));
    };
    problem_.settings.score = score;
    problem_.settings.renormalize = true;
    problem_.settings.selection_bias = {};
    expect_factor(logits, 1.5 * (6 * of(2) + 2 * of(1)) / (of(2) + of(1)));  // experts 3 and 1
    problem_.settings.selection_bias = {3, 0, 0, -1};
    expect_factor(logits, 1.5 * (of(-4) + 2 * of(1)) / (of(-4) + of(1)));  // experts 0 and 1
    expect_factor({-20, -21, -22, -23}, 1.5 * (of(-20) + 2 * of(-21)) / (of(-20) + of(-21)));
    expect_factor(std::vector<float>(4, -INFINITY), 0);
    problem_.settings.renormalize = false;
    expect_factor(logits, 1.5 * (of(-4) + 2 * of(1)));
  }
}

TEST_P(MoeRoutingByHand, TakesTheCallersChoicesAsTheyAre) {
  problem_.settings.routing_scale = 1.5F;
  expect_factor({0.5F, -2}, 0.5 * 6 - 2 * 1, {3, 0});
  expect_factor({0.5F, 2}, 2.5 * 4, {2, 2});
  expect_factor({0.5F, NAN}, 0.5 * 6, {3, -1});
  expect_factor({INFINITY, 0.5F}, 0.5 * 2, {4, 1});
  expect_factor({1, NAN}, 0, {-1, -1});
}

TEST_P(MoeRoutingByHand, AnExpertHeldElsewhereKeepsItsShareOfTheWeight) {
  problem_.settings.expert_map = {-1, 3, 0, -1, 1, 2};
  expect_factor({1, 1, 0, 0, 0, 0}, 0.5 * 6);
  expect_factor({1, 0, 0, 1, 0, 0}, 0);
  expect_factor({1, 0.5F}, 0.5 * 4, {3, 5});
}

TEST_P(MoeRoutingByHand, TheSharedExpertIsClampedAndUnweighted) {
  problem_.settings.shared_expert = true;
  problem_.settings.routing_scale = 3;
  expect_factor({0, 1, 1}, 3 * (0.5 * 2 + 0.5 * 4) + 6);
  expect_factor({1, 1}, 6, {3, -1});  // no id names the shared expert
}

NYBBLE_TEST_EVERY_KERNEL(MoeRoutingByHand, MoeOp);

}  // namespace
}  // namespace nybble::test
