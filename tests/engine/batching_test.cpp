// How a request is scheduled changes its logits only by rounding.
#include <numeric>

#include "nybble/plan/presets.h"
#include "tests/engine/generate.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

class BatchingTest : public OnEveryBackend {
 protected:
  // Of several lengths, and two pairs start alike.
  static std::vector<Prompt> prompts(SamplingParameters parameters = {}) {
    parameters.max_tokens = 30;
    parameters.logprobs = 5;
    parameters.seed = 1;
    std::vector<Prompt> all;
    for (const auto& [length, seed] : {std::pair{1, 1}, {40, 2}, {17, 3}, {16, 4}, {61, 2}, {33, 3}}) {
      all.push_back({random_prompt(length, seed), parameters});
    }
    return all;
  }

  // Compares every log-probability with that from the same tokens run alone, in one step.
  static void expect_as_alone(Engine& engine, const std::vector<Prompt>& prompts) {
    Engine alone(tiny_model(), {.device = device()});
    const std::vector<double> errors = sorted_errors(engine, alone, prompts);
    if (GetParam() == Backend::kReference) {
      EXPECT_LE(errors.back(), 1e-4);
    }
    // Rounding may flip a near-tie between experts, so the worst tenth of positions is left free.
    EXPECT_LE(errors[errors.size() * 9 / 10], 0.1);
  }

  static double rounding() { return GetParam() == Backend::kCuda ? 0.02 : 1e-4; }

  static std::vector<double> sorted_errors(Engine& engine, Engine& alone,
                                           const std::vector<Prompt>& prompts) {
    std::vector<double> errors;
    for (size_t index = 0; const RequestOutput& output : generate_all(engine, prompts)) {
      Tokens tokens = prompts[index].token_ids;
      EXPECT_EQ(output.logprobs.size(), 30);
      EXPECT_EQ(output.prompt_logprobs.size(),
                prompts[index++].parameters.prompt_logprobs ? tokens.size() - 1 : 0);
      tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
      std::vector<TokenLogprobs> reported = output.prompt_logprobs;
      reported.insert(reported.end(), output.logprobs.begin(), output.logprobs.end());
      const std::vector<float> logits = alone.logits(tokens);
      for (size_t next = tokens.size() - reported.size(); const TokenLogprobs& entry : reported) {
        errors.push_back(largest_error(entry, tokens[next], row_of(logits, next - 1)));
        ++next;
      }
    }
    std::ranges::sort(errors);
    return errors;
  }

 private:
  static double largest_error(const TokenLogprobs& entry, int64_t token, std::span<const float> logits) {
    double mass = 0;
    for (const double logit : logits) mass += std::exp(logit);
    double error = std::abs(entry.logprob - logits[token] + std::log(mass));
    for (const auto& [other, logprob] : entry.likeliest) {
      error = std::max(error, std::abs(logprob - logits[other] + std::log(mass)));
    }
    return std::isnan(error) ? INFINITY : error;
  }
};

TEST_P(BatchingTest, InABatchWithChunkedPrompts) {
  Engine engine(tiny_model(), {.device = device(), .max_num_batched_tokens = 24, .max_num_seqs = 4});
  expect_as_alone(engine, prompts({.prompt_logprobs = 3}));
}

TEST_P(BatchingTest, AfterPreemption) {
  Engine engine(tiny_model(),
                {.device = device(), .max_num_batched_tokens = 24, .num_gpu_blocks_override = 8});
  expect_as_alone(engine, prompts({.prompt_logprobs = 0}));
  EXPECT_GT(engine.loop().statistics().preemptions, 0);
  EXPECT_EQ(engine.loop().statistics().kv_pages_in_use, 0);
}

TEST_P(BatchingTest, WithPrefixHits) {
  Engine engine(tiny_model(), {.device = device(), .enable_prefix_caching = true});
  expect_as_alone(engine, prompts());
  EXPECT_EQ(engine.loop().statistics().cached_prompt_tokens, 32 + 16);  // even within one step
  expect_as_alone(engine, prompts());
  EXPECT_EQ(engine.loop().statistics().cached_prompt_tokens, 48 + 32 + 16 + 48 + 32);
}

TEST_P(BatchingTest, InAPaddedGraphAfterWarmingUp) {
  Engine engine(tiny_model(), {.device = device(), .max_num_batched_tokens = 64});
  engine.warm_up();
  std::vector<Prompt> many(19, prompts().front());
  for (uint64_t seed = 0; Prompt & prompt : many) prompt.token_ids = random_prompt(2, ++seed);
  expect_as_alone(engine, many);
}

TEST_P(BatchingTest, AtEveryPositionOfADenseModel) {
  for (const char* type : {"bf16", "fp8_e4m3", "mxfp8"}) {
    Engine alone(tiny_model({.has_experts = false}), {.device = device(), .kv_cache_dtype = type});
    Engine engine(tiny_model({.has_experts = false}), {.device = device(),
                                                       .kv_cache_dtype = type,
                                                       .max_num_batched_tokens = 24,
                                                       .enable_prefix_caching = true,
                                                       .num_gpu_blocks_override = 8});
    EXPECT_LE(sorted_errors(engine, alone, prompts()).back(), rounding()) << type;
    EXPECT_GT(engine.loop().statistics().preemptions, 0);
  }
}

TEST_P(BatchingTest, InABatchTooLargeForAGraph) {
  if (GetParam() == Backend::kReference) GTEST_SKIP() << "too slow on the reference back end";
  Engine alone(tiny_model({.has_experts = false}), {.device = device()});
  Engine engine(tiny_model({.has_experts = false}),
                {.device = device(), .max_num_batched_tokens = 600, .max_num_seqs = 300});
  std::vector<Prompt> many(300, prompts().front());
  for (uint64_t seed = 0; Prompt & prompt : many) prompt.token_ids = random_prompt(2, ++seed);
  EXPECT_LE(sorted_errors(engine, alone, many).back(), rounding());
}

// The host has not yet seen the latest token when it prepares a step, and the device must count it.
TEST_P(BatchingTest, APenaltyCountsEveryEarlierToken) {
  Engine engine(tiny_model(), {.device = device()});
  SamplingParameters parameters{.max_tokens = 8, .temperature = 0, .repetition_penalty = 1000};
  for (int64_t token = 10; token < 19; ++token) parameters.logit_bias[token] = 100;
  for (const RequestOutput& output : generate_all(engine, {{{10}, parameters}, {{3, 10}, parameters}})) {
    EXPECT_THAT(output.tokens, testing::UnorderedElementsAre(11, 12, 13, 14, 15, 16, 17, 18));
  }
}

NYBBLE_ON_EVERY_BACKEND(BatchingTest);

TEST(StepLimits, AreLongerForOnePromptOnlyByDefaultAndOnHopper) {
  const auto lengths = [](const EngineOptions& options, std::string_view device) {
    const StepLimits limits = step_limits(options, describe_device(device));
    return std::pair<int, int>(limits.tokens, limits.shared_tokens());
  };
  EXPECT_EQ(lengths({}, "h100"), std::pair(8192, 2048));
  EXPECT_EQ(lengths({.max_model_len = 1024}, "h100"), std::pair(2048, 2048));
  EXPECT_EQ(lengths({}, "rtx-5090"), std::pair(2048, 2048));
  EXPECT_EQ(lengths({.offload_experts = true}, "h100"), std::pair(2048, 2048));
  EXPECT_EQ(lengths({.max_num_batched_tokens = 4096}, "h100"), std::pair(4096, 4096));
}

}  // namespace
}  // namespace nybble::test
