// Routers other than the plain softmax, empty slots, expert maps and the shared expert.
#include <cmath>

#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

// With biases, so that an empty slot which reached an expert would show.
MoeProblem small_moe(int64_t experts, int top_k, WeightFormat format = WeightFormat::kNvfp4) {
  return like_gpt_oss(generated_moe({experts, top_k, 128, 64}, format), 1.5F);
}

// Coarse values make many exact ties, and no near ones for back ends to round differently.
void round_to_steps(std::vector<float>& values, float step) {
  for (float& value : values) value = std::round(value / step) * step;
}

void use_biased_scores(MoeProblem& problem, RouterScore score) {
  problem.settings.score = score;
  problem.settings.routing_scale = 1.5F;
  problem.settings.selection_bias = random_matrix(1, problem.op().router_experts(), 21, 0.2F).values;
  round_to_steps(problem.settings.selection_bias, 0.0625F);
}

MoeInputs coarse_inputs(const MoeOp& op, int64_t tokens) {
  MoeInputs inputs = MoeInputs::random(op, tokens);
  round_to_steps(inputs.logits.values, 0.25F);
  return inputs;
}

TestWeights select_experts(const TestWeights& all, const std::vector<int32_t>& experts) {
  TestWeights some{{.format = all.stack.format, .experts = std::ssize(experts), .gated = all.stack.gated},
                   all.storage};
  const auto append = [&](auto& target, const auto& source, int64_t expert) {
    const int64_t count = std::ssize(source) / all.stack.experts;
    target.insert(target.end(), source.begin() + expert * count, source.begin() + (expert + 1) * count);
  };
  for (const int32_t expert : experts) {
    append(some.stack.matrices, all.stack.matrices, expert);
    append(some.stack.bias, all.stack.bias, expert);
  }
  return some;
}

// The part of a layer that holds `experts`, of which only the last may be the shared one.
MoeProblem part_of(const MoeProblem& whole, const std::vector<int32_t>& experts) {
  MoeProblem part = whole;
  part.gate_up = select_experts(whole.gate_up, experts);
  part.down = select_experts(whole.down, experts);
  part.settings.expert_map.assign(whole.op().router_experts(), -1);
  part.settings.shared_expert = experts.back() == std::ssize(part.settings.expert_map);
  for (int32_t local = 0; local < part.op().routed_experts(); ++local)
    part.settings.expert_map[experts[local]] = local;
  return part;
}

class MoeRouting : public MoeTest {
 protected:
  void expect_parts_to_sum(const MoeProblem& whole, const MoeInputs& inputs,
                           const std::vector<std::vector<int32_t>>& parts) {
    const HostMatrix& expected =
        shared_result([&] { return MoeRunner(reference_target<MoeOp>(), whole).run(inputs); });
    for (const int64_t tokens : {int64_t{1}, inputs.input.rows}) {
      if (!admits(whole.op(), tokens)) continue;
      HostMatrix sum(tokens, expected.columns);
      for (const std::vector<int32_t>& experts : parts) {
        const HostMatrix share = MoeRunner(target(), part_of(whole, experts)).run(inputs.first_rows(tokens));
        std::ranges::transform(sum.values, share.values, sum.values.begin(), std::plus());
      }
      EXPECT_TRUE(is_close(sum, expected.first_rows(tokens), tolerance(whole.op()))) << tokens << " tokens";
    }
  }
};

TEST_P(MoeRouting, ScoresWithAndWithoutABias) {
  for (const int64_t experts : {12, 256, 300}) {
    for (const RouterScore score : {RouterScore::kSigmoid, RouterScore::kSqrtSoftplus}) {
      MoeProblem problem = small_moe(experts, 6);
      use_biased_scores(problem, score);
      const MoeInputs inputs = coarse_inputs(problem.op(), 33);
      expect_agreement_on(problem, inputs, {1, 3, 33}, {.spacing = Spacing::kPadded});
      if (experts > 12) continue;
      problem.settings.renormalize = false;
      expect_agreement_on(problem, inputs, {1, 33});
      problem.settings.selection_bias.clear();
      expect_agreement_on(problem, inputs, {1, 33});
    }
  }
}

// The expected result comes from the caller's choices, with weights that are worked out here.
TEST_P(MoeRouting, ATableNamesEachTokensExperts) {
  constexpr int kTopK = 6;
  constexpr int32_t kVocabulary = 50;
  constexpr int64_t kTokens = 40;
  MoeProblem problem = small_moe(12, kTopK);
  problem.settings.score = RouterScore::kSqrtSoftplus;
  problem.settings.routing_scale = 1.5F;
  problem.adds_shared_output = true;
  std::vector<int32_t> table(size_t{kVocabulary} * kTopK);  // most rows name some expert twice
  for (size_t index = 0; index < table.size(); ++index)
    table[index] = static_cast<int32_t>(random_bits(3, index) % 12);

  MoeInputs inputs = MoeInputs::random(problem.op(), kTokens);
  MoeInputs chosen = inputs;
  chosen.logits = HostMatrix(kTokens, kTopK);
  for (int64_t token = 0; token < kTokens; ++token) {
    const auto id = static_cast<int32_t>((kVocabulary - 1 + 7 * token) % kVocabulary);
    inputs.token_ids.push_back(token % 3 == 0 ? ~static_cast<int32_t>(inputs.draws.size()) : id);
    if (token % 3 == 0) inputs.draws.push_back(id);
    float total = 0;
    for (int slot = 0; slot < kTopK; ++slot) {
      const int32_t expert = chosen.expert_ids.emplace_back(table[id * kTopK + slot]);
      total += chosen.logits.at(token, slot) =
          std::sqrt(std::log1p(std::exp(inputs.logits.at(token, expert))));
    }
    for (float& weight : chosen.logits.row(token)) weight *= 1.5F / total;
  }
  const HostMatrix& expected = reference_result(problem, chosen);
  problem.expert_table = table;
  for (const int64_t tokens : {int64_t{1}, int64_t{4}, int64_t{9}, kTokens}) {
    if (!admits(problem.op(), tokens)) continue;
    EXPECT_TRUE(is_close(MoeRunner(target(), problem).run(inputs.first_rows(tokens)),
                         expected.first_rows(tokens), tolerance(problem.op())))
        << tokens << " tokens";
  }
}

TEST_P(MoeRouting, ABadRowOfScoresHarmsNoOther) {
  for (const RouterScore score : {RouterScore::kSigmoid, RouterScore::kSqrtSoftplus}) {
    for (const int64_t experts : {12, 300}) {
      MoeProblem problem = small_moe(experts, 4);
      use_biased_scores(problem, score);
      if (!admits(problem.op(), 7)) continue;
      const MoeRunner runner(target(), problem);
      MoeInputs inputs = coarse_inputs(problem.op(), 7);
      const HostMatrix clean = runner.run(inputs);
      std::ranges::fill(inputs.logits.row(0), NAN);
      std::ranges::fill(inputs.logits.row(1), INFINITY);
      std::ranges::fill(inputs.logits.row(2), -INFINITY);
      const std::vector<int64_t> others = index_range(3, 4);
      EXPECT_TRUE(is_close(runner.run(inputs).select_rows(others), clean.select_rows(others), 0));
    }
  }
}

TEST_P(MoeRouting, OneNanAmongATokensLogitsMakesItsOutputNan) {
  for (const RouterScore score : {RouterScore::kSoftmax, RouterScore::kSigmoid, RouterScore::kSqrtSoftplus}) {
    for (const auto& [experts, tokens] : {std::pair{40, 1}, {200, 8}, {300, 33}, {40, 130}}) {
      MoeProblem problem = small_moe(experts, 4);
      if (score != RouterScore::kSoftmax) use_biased_scores(problem, score);
      problem.settings.renormalize = tokens != 8;
      if (!admits(problem.op(), tokens)) continue;
      MoeInputs inputs = MoeInputs::random(problem.op(), tokens);
      for (int token = 0; token < tokens; token += 2) {
        inputs.logits.at(token, experts - 1 - token * 7 % experts) = token % 4 == 0 ? NAN : -NAN;
      }
      HostMatrix output = MoeRunner(target(), problem).run(inputs);
      for (int token = 0; token < tokens; ++token) {
        EXPECT_EQ(std::ranges::count_if(output.row(token), [](float value) { return std::isnan(value); }),
                  token % 2 == 0 ? output.columns : 0)
            << problem.op().describe() << ", token " << token << " of " << tokens;
      }
    }
  }
}

TEST_P(MoeRouting, TheCallersIdsMayRepeatOrBeOutOfRange) {
  for (const WeightFormat format : kResidentFormats) {
    const MoeProblem problem = small_moe(5, 3, format);
    expect_agreement_on(problem, MoeInputs::chosen(problem.op(), 130), {1, 8, 33, 130},
                        {.spacing = Spacing::kPadded});
  }
  const MoeProblem problem = small_moe(5, 3);
  MoeInputs inputs = MoeInputs::chosen(problem.op(), 600);
  expect_agreement_on(problem, inputs, {600});  // more than one pass of the CPU's
  std::ranges::fill(inputs.expert_ids, 2);
  std::ranges::fill(inputs.logits.values, 0.25F);
  expect_agreement_on(problem, inputs.first_rows(65), {1, 65});
}

TEST_P(MoeRouting, PaddingRowsGiveZerosAndHarmNoOther) {
  const MoeProblem problem = small_moe(64, 8);
  const MoeRunner runner(target(), problem);
  for (const auto& [real, tokens] : {std::pair{0, 1}, {0, 65}, {1, 8}, {30, 65}}) {
    if (!admits(problem.op(), tokens)) continue;
    MoeInputs inputs = MoeInputs::chosen(problem.op(), tokens);
    HostMatrix expected = runner.run(inputs);
    for (int64_t row = real; row < tokens; ++row) {
      std::ranges::fill(inputs.input.row(row), NAN);
      std::ranges::fill(inputs.logits.row(row), NAN);
      std::fill_n(inputs.expert_ids.begin() + row * problem.settings.top_k, problem.settings.top_k, -1);
      std::ranges::fill(expected.row(row), 0);
    }
    EXPECT_TRUE(runner.run(inputs, {.replays = 3}).values == expected.values)
        << real << " real rows of " << tokens;
  }
}

TEST_P(MoeRouting, PartsSumToTheWhole) {
  MoeProblem whole = small_moe(9, 3);
  whole.settings.renormalize = false;
  expect_parts_to_sum(whole, coarse_inputs(whole.op(), 40), {{7, 0, 3, 4}, {5}, {8, 1, 2, 6}});
  whole.settings.shared_expert = true;
  use_biased_scores(whole, RouterScore::kSqrtSoftplus);
  expect_parts_to_sum(whole, coarse_inputs(whole.op(), 40), {{7, 0, 3, 4}, {5}, {1, 2, 6, 8}});
  expect_parts_to_sum(whole, MoeInputs::chosen(whole.op(), 40), {{7, 0, 3, 4}, {1, 2, 6, 5}, {8}});
}

TEST_P(MoeRouting, AFewOfManyExperts) {
  MoeProblem problem = small_moe(40, 10);
  problem.settings.expert_map.assign(400, -1);
  for (int64_t local = 0; local < 40; ++local)
    problem.settings.expert_map[399 - 10 * local] = static_cast<int32_t>(local);
  expect_agreement(problem, {1, 8, 65});
}

TEST_P(MoeRouting, ASharedExpert) {
  for (const auto& [experts, top_k] : {std::pair{5, 4}, {33, 6}, {33, 16}}) {
    MoeProblem problem = small_moe(experts, top_k, WeightFormat::kMxfp4);
    problem.settings.shared_expert = true;
    problem.settings.routing_scale = 2.5F;
    expect_agreement(problem, {1, 8, 130});
  }
}

TEST_P(MoeRouting, AGatedSharedExpertInTheWeightsOrApart) {
  for (const bool apart : {false, true}) {
    for (const auto& [experts, top_k, hidden] : {std::tuple{256, 8, 64}, {512, 10, 32}, {4, 2, 1056}}) {
      MoeProblem problem =
          generated_moe({experts + (apart ? 0 : 1), top_k, hidden, 32}, WeightFormat::kNvfp4);
      problem.settings.shared_expert = !apart;
      problem.adds_shared_output = apart;
      problem.gates_shared = true;
      expect_agreement(problem, {1, 8, 65}, {.spacing = Spacing::kPadded});
    }
  }
  MoeProblem ungated = generated_moe({4, 2, 72, 32}, WeightFormat::kBFloat16);  // ends inside a strip
  ungated.adds_shared_output = true;
  expect_agreement(ungated, {1, 33});
}

TEST_P(MoeRouting, ASharedExpertsWeightIsTheSigmoidOfItsLogit) {
  MoeProblem problem = small_moe(4, 2);
  problem.adds_shared_output = problem.gates_shared = true;
  if (!admits(problem.op(), 4)) return;
  MoeInputs inputs = MoeInputs::chosen(problem.op(), 4);
  std::ranges::fill(inputs.expert_ids, -1);
  HostMatrix logits(4, 1);
  logits.values = {-200, 0, std::log(3.0F), 200};
  HostMatrix shared(4, problem.op().hidden());
  std::ranges::fill(shared.values, 4);
  inputs.shared_logits = logits;
  inputs.shared_output = shared;
  for (int64_t token = 0; const float expected : {0.0F, 2.0F, 3.0F, 4.0F})
    std::ranges::fill(shared.row(token++), expected);
  EXPECT_TRUE(is_close(MoeRunner(target(), problem).run(inputs), shared, 1e-6));
}

NYBBLE_TEST_AGAINST_REFERENCE(MoeRouting, MoeOp);

}  // namespace
}  // namespace nybble::test
