// A model's own drafter, through the whole engine.
#include <cmath>
#include <numeric>

#include "tests/engine/deferring_device.h"
#include "tests/engine/generate.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

SpeculationOptions whole_drafts(int64_t tokens) {
  return {.num_speculative_tokens = tokens, .drafter = DrafterOptions{}, .adaptive = false};
}

// So hot that the noise, which a draft shares with the model's draw, decides most tokens.
SamplingParameters hot(int64_t tokens, uint64_t seed) {
  return {.max_tokens = tokens, .temperature = 4, .seed = seed, .ignore_eos = true, .logprobs = 0};
}

Tokens whole_text(const Prompt& prompt, const RequestOutput& output) {
  Tokens text = prompt.token_ids;
  text.insert(text.end(), output.tokens.begin(), output.tokens.end());
  return text;
}

int64_t total(const std::vector<int64_t>& counts) { return std::reduce(counts.begin(), counts.end()); }

class ModelDrafter : public OnEveryBackend {
 protected:
  static double tolerance() { return GetParam() == Backend::kCuda ? 0.1 : 1e-3; }

  // Holds every `period`-th draft against that of an engine that reads the same text as one prompt. A
  // request's seed is its index. Returns how many drafted tokens that compared.
  static int64_t expect_as_if_read_at_once(const TinyShape& shape, const std::vector<DraftRecord>& records,
                                           const std::vector<Tokens>& texts, int64_t period) {
    constexpr int64_t kPlaces = 3;
    Engine cold(tiny_model(shape), {.device = device(), .speculative_config = whole_drafts(kPlaces)});
    cold.record_drafts(true);
    int64_t compared = 0;
    for (auto first = records.begin(); first != records.end(); ++first) {
      const Tokens& text = texts[first->seed];
      if (first->place > 0 || first->position % period != 0 || first->position > std::ssize(text)) continue;
      SamplingParameters parameters = hot(3, first->seed);
      parameters.logit_bias = {{text[first->position - 1], 100}};
      generate(cold, Tokens(text.begin(), text.begin() + first->position - 1), parameters);
      const std::vector<DraftRecord> expected = cold.take_drafts();
      auto record = first;
      for (int64_t place = 0; place < kPlaces; ++place, ++compared) {
        record = std::find_if(record, records.end(), [&](const DraftRecord& other) {
          return other.seed == first->seed && other.place == place;
        });
        EXPECT_EQ(record->position, expected.at(place).position);
        EXPECT_THAT(record->logits,
                    testing::Pointwise(testing::FloatNear(tolerance()), expected[place].logits))
            << "request " << record->seed << ", position " << record->position << ", place " << place;
        if (record->token != expected[place].token) break;  // a near-tie
      }
    }
    return compared;
  }
};

TEST_P(ModelDrafter, ItsStateIsRightAfterChunksRejectionsPreemptionAndCacheHits) {
  for (const bool is_hybrid : {false, true}) {
    SCOPED_TRACE(is_hybrid);
    const TinyShape shape{.has_experts = false, .is_hybrid = is_hybrid, .has_drafter = true};
    Engine engine(tiny_model(shape), {.device = device(),
                                      .max_num_batched_tokens = 28,
                                      .enable_prefix_caching = true,
                                      .num_gpu_blocks_override = 9,
                                      .speculative_config = whole_drafts(3)});
    engine.record_drafts(true);
    // They part from each other just before, at and after the ends of pages.
    std::vector<Prompt> prompts;
    for (const int64_t shared : {40, 32, 33, 16, 31}) {
      Tokens prompt = random_prompt(42, 0);
      prompt[shared] = std::ssize(prompts);
      prompts.push_back({prompt, hot(28, prompts.size())});
    }
    std::vector<Tokens> texts;
    for (const RequestOutput& output : generate_all(engine, prompts))
      texts.push_back(whole_text(prompts[texts.size()], output));
    EXPECT_GT(expect_as_if_read_at_once(shape, engine.take_drafts(), texts, 5), 20);

    const EngineStatistics statistics = engine.loop().statistics();
    EXPECT_GT(statistics.preemptions, 0);
    EXPECT_GT(statistics.cached_prompt_tokens, 0);
    EXPECT_GT(statistics.accepted_tokens.back(), 0);
    EXPECT_LT(statistics.accepted_tokens.front(), statistics.drafts);
    EXPECT_EQ(statistics.state_usage, 0);
  }
}

TEST_P(ModelDrafter, ItKeepsUpWhileTooManyRequestsRunToDraft) {
  const TinyShape shape{.has_experts = false, .has_drafter = true};
  Engine engine(tiny_model(shape),
                {.device = device(), .max_num_batched_tokens = 4, .speculative_config = whole_drafts(3)});
  engine.record_drafts(true);
  std::vector<Prompt> prompts;
  for (uint64_t seed = 0; seed < 3; ++seed)
    prompts.push_back({random_prompt(1, seed), hot(seed == 0 ? 30 : 18, seed)});
  const Tokens text = whole_text(prompts[0], generate_all(engine, prompts)[0]);
  const std::vector<DraftRecord> records = engine.take_drafts();
  EXPECT_GT(records.at(0).position, 18);
  EXPECT_GT(expect_as_if_read_at_once(shape, records, {text}, 1), 5);
}

// Windows and recurrent state must be as if the rejected tokens had never run.
TEST_P(ModelDrafter, ADraftMayBeRejectedAtAnyIndex) {
  constexpr int32_t kDraftTokens = 3;
  for (const bool is_hybrid : {false, true}) {
    Engine engine(tiny_model({.has_experts = false, .is_hybrid = is_hybrid, .has_drafter = true}),
                  {.device = device(), .speculative_config = whole_drafts(kDraftTokens)});
    for (int32_t accepted = 0; accepted <= kDraftTokens; ++accepted) {
      SCOPED_TRACE(accepted);
      engine.observe({.forced_acceptance = [accepted] { return accepted; }});
      const Prompt prompt{random_prompt(20, 1), hot(2 + 8 * (1 + accepted), 0)};
      const int64_t steps = engine.loop().statistics().steps;
      const RequestOutput output = generate_all(engine, {prompt}).front();
      EXPECT_EQ(engine.loop().statistics().steps - steps, 10);
      // Forced tokens are not those that were reported on, so the last step, which has no draft, must tell.
      const Tokens text = whole_text(prompt, output);
      const std::vector<float> logits = engine.logits(text);
      EXPECT_NEAR(output.logprobs.back().logprob, logprob_of(row_of(logits, text.size() - 2), text.back()),
                  GetParam() == Backend::kCuda ? 0.04 : 1e-4);
    }
  }
}

TEST_P(ModelDrafter, ItDraftsToTheEndOfTheContext) {
  Engine engine(tiny_model({.max_positions = 32, .has_drafter = true}),
                {.device = device(), .max_num_seqs = 1, .speculative_config = whole_drafts(4)});
  engine.warm_up();
  engine.observe({.forced_acceptance = [] { return 4; }});
  for (int64_t length = 8; length < 14; ++length)
    EXPECT_EQ(generate(engine, random_prompt(length, 1), hot(99, 0)).size(), 32 - length);
  EXPECT_GT(engine.loop().statistics().accepted_tokens.back(), 0);
}

NYBBLE_ON_EVERY_BACKEND(ModelDrafter);

// Pearson's test of whole replies, against their probabilities from the model's logits.
TEST(ModelDrafterDistribution, RepliesFollowTheModelAndNotItsDrafter) {
  constexpr int64_t kVocabulary = 4;
  constexpr int64_t kLength = 4;
  constexpr int64_t kReplies = 3000;
  constexpr double kTemperature = 1.2;
  Engine engine(tiny_model({.has_experts = false, .has_drafter = true, .vocabulary = kVocabulary}),
                {.speculative_config = whole_drafts(2)});
  std::vector<Prompt> prompts;
  for (uint64_t seed = 0; seed < kReplies; ++seed)
    prompts.push_back({{1}, {.max_tokens = kLength, .temperature = kTemperature, .seed = seed}});
  std::map<Tokens, double> counts;  // by the tokens that may have been drafted, and the one before them
  for (const RequestOutput& output : generate_all(engine, prompts))
    ++counts[{1, output.tokens[0], output.tokens[1], output.tokens[2]}];

  double statistic = 0;
  constexpr int64_t kCells = kVocabulary * kVocabulary * kVocabulary;
  for (int64_t cell = 0; cell < kCells; ++cell) {
    const Tokens text = {1, cell % kVocabulary, cell / kVocabulary % kVocabulary,
                         cell / kVocabulary / kVocabulary};
    std::vector<float> logits = engine.logits(text);
    for (float& logit : logits) logit /= kTemperature;
    double expected = kReplies;
    for (int64_t row = 0; row < 3; ++row)
      expected *=
          std::exp(logprob_of(std::span(logits).subspan(row * kVocabulary, kVocabulary), text[row + 1]));
    statistic += std::pow(counts[text] - expected, 2) / expected;
  }
  EXPECT_LT(statistic, 104) << "which 63 degrees of freedom pass once in a thousand";
  // The drafter lacks a third of the vocabulary, and knows nothing of the rest.
  const EngineStatistics statistics = engine.loop().statistics();
  EXPECT_GT(statistics.accepted_tokens.back(), kReplies / 50);
  EXPECT_LT(total(statistics.accepted_tokens), statistics.draft_tokens / 2);
}

// The host must not need the draws before it has queued the passes, nor the drafts before the next step.
TEST(ModelDrafterOrdering, TheDeviceHasWorkQueuedWheneverTheHostWaits) {
  auto device = std::make_unique<DeferringDevice>();
  DeferringDevice& deferring = *device;
  Engine engine(std::move(device), tiny_model({.has_drafter = true}),
                {.speculative_config = whole_drafts(3)});
  SamplingParameters parameters = hot(30, 0);
  parameters.frequency_penalty = 1;
  parameters.bans = std::make_shared<TokenBans>(TokenBans{.repeated_ngram = 2});
  generate(engine, random_prompt(5, 0), parameters);  // so that the buffers of adjustments have grown
  engine.loop().between_steps([&] { deferring.idle_waits = 0; });
  generate(engine, random_prompt(5, 0), parameters);
  engine.loop().between_steps([&] { EXPECT_EQ(deferring.idle_waits, 0); });
  EXPECT_GT(engine.loop().statistics().drafts, 10);
}

TEST(ModelDrafterOptions, TheModelAndTheOptionsMustAgree) {
  EXPECT_THAT([] { Engine(tiny_model(), {.speculative_config = whole_drafts(2)}); },
              refuses_with("opened without a drafter"));
  EXPECT_THAT([] { Engine(tiny_model({.has_drafter = true}), {}); }, refuses_with("opened with a drafter"));
}

}  // namespace
}  // namespace nybble::test
