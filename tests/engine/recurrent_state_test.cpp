// However a hybrid's requests are cut, resumed or drafted, they give what they give when read in one piece.
#include "tests/engine/generate.h"
#include "tests/engine/tiny_model.h"
#include "tests/scheduling/scripted_drafter.h"

namespace nybble::test {
namespace {

Model hybrid() { return tiny_model({.layers = 3, .has_experts = false, .is_hybrid = true}); }

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tokens message(int64_t length, uint64_t seed) {
  Tokens tokens = random_prompt(length, seed);
  std::ranges::replace(tokens, kTinyEndToken, 0);
  tokens.back() = kTinyEndToken;
  return tokens;
}

class RecurrentState : public OnEveryBackend {
 protected:
  static SamplingParameters reply_of(int64_t tokens) {
    return {.max_tokens = tokens, .seed = 1, .ignore_eos = true, .logprobs = 0};
  }

  // Holds each token's log-probability against that from a cold engine, so a flipped near-tie does no harm.
  static std::vector<RequestOutput> generate_checked(Engine& engine, const std::vector<Prompt>& prompts) {
    std::vector<RequestOutput> outputs = generate_all(engine, prompts);
    Engine cold(hybrid(), {.device = device(), .max_num_batched_tokens = 256, .max_num_seqs = 1});
    for (size_t index = 0; index < prompts.size(); ++index) {
      const Tokens whole = prompts[index].token_ids + tokens_of(outputs[index]);
      const std::vector<float> logits = cold.logits(whole);
      size_t position = prompts[index].parameters.prompt_logprobs ? 0 : prompts[index].token_ids.size() - 1;
      for (const auto* reports : {&outputs[index].prompt_logprobs, &outputs[index].logprobs}) {
        for (const TokenLogprobs& report : *reports) {
          const std::span<const float> row = row_of(logits, position++);
          EXPECT_NEAR(report.logprob, logprob_of(row, whole[position]),
                      GetParam() == Backend::kCuda ? 0.04 : 1e-4)
              << "request " << index << ", position " << position;
        }
      }
      EXPECT_EQ(position, whole.size() - 1);
    }
    EXPECT_EQ(engine.loop().statistics().state_usage, 0);
    return outputs;
  }

  static RequestOutput reply_to(Engine& engine, const Tokens& prompt, int64_t tokens) {
    return generate_checked(engine, {{prompt, reply_of(tokens)}}).front();
  }

  // Drafts what plain decoding gave, but for a wrong token at index `wrong` of every draft.
  static void draft_from(Engine& engine, size_t prompt_length, const RequestOutput& plain, size_t wrong) {
    engine.use_drafter(std::make_shared<ScriptedDrafter>([=](const DraftRequest& asked) {
      Draft draft = right_draft(asked, prompt_length, plain.tokens);
      if (wrong < draft.size()) draft[wrong] = (draft[wrong] + 1) % kTinyVocabulary;
      return draft;
    }));
  }
};

TEST_P(RecurrentState, TheNextTurnAndAnotherChatResumeFromSnapshots) {
  const Tokens system = message(50, 1);
  const Tokens first = system + message(50, 2) + Tokens{1, 2, 3};
  const Tokens opening(12, 4);  // which the next turn may drop
  for (const int64_t step_tokens : {256, 32, 7}) {
    SCOPED_TRACE(step_tokens);
    Engine engine(hybrid(),
                  {.device = device(), .max_num_batched_tokens = step_tokens, .enable_prefix_caching = true});
    const RequestOutput reply = reply_to(engine, first + opening, 32);
    EXPECT_EQ(reply.cached_tokens, 0);
    EXPECT_EQ(reply_to(engine, first + message(10, 3), 4).cached_tokens, 96);
    EXPECT_EQ(reply_to(engine, first + opening + tokens_of(reply) + message(9, 4), 4).cached_tokens, 144);
    EXPECT_EQ(reply_to(engine, system + message(20, 5), 4).cached_tokens, 48);
  }
}

TEST_P(RecurrentState, SnapshotsAreAlsoLeftWhileDrafting) {
  Engine engine(
      hybrid(),
      {.device = device(), .enable_prefix_caching = true, .speculative_config = SpeculationOptions{5}});
  engine.use_drafter(nullptr);
  const Tokens first = message(27, 1);
  const RequestOutput plain = reply_to(engine, first, 40);
  engine.reset_prefix_cache();
  draft_from(engine, first.size(), plain, 3);
  const RequestOutput drafted = reply_to(engine, first, 40);
  EXPECT_GT(engine.loop().statistics().accepted_tokens.front(), 0);
  engine.use_drafter(nullptr);
  EXPECT_EQ(reply_to(engine, first + tokens_of(drafted) + message(9, 4), 4).cached_tokens, 64);
}

TEST_P(RecurrentState, PromptsThatAreCutShareAStepWithDecodingOnes) {
  Engine engine(
      hybrid(),
      {.device = device(), .max_num_batched_tokens = 160, .max_num_seqs = 8, .enable_prefix_caching = true});
  engine.warm_up();
  std::vector<Prompt> prompts;
  for (int64_t index = 0; index < 7; ++index) {
    prompts.push_back({message(2 + 9 * index, index) + message(33 - 4 * index, 9 + index), reply_of(6)});
    if (index % 2 == 0) prompts.back().parameters.prompt_logprobs = 0;
  }
  generate_checked(engine, prompts);
  for (Prompt& prompt : prompts) prompt.parameters.prompt_logprobs.reset();
  for (const RequestOutput& output : generate_checked(engine, prompts)) EXPECT_GT(output.cached_tokens, 0);
}

TEST_P(RecurrentState, ADraftMayBeRejectedAtAnyIndex) {
  constexpr size_t kDraftTokens = 4;
  for (const bool eager : {false, true}) {
    Engine engine(
        hybrid(),
        {.device = device(), .enforce_eager = eager, .speculative_config = SpeculationOptions{kDraftTokens}});
    engine.use_drafter(nullptr);
    const Tokens prompt = random_prompt(10, 1);
    const RequestOutput plain = reply_to(engine, prompt, 16);
    for (size_t wrong = 0; wrong <= kDraftTokens; ++wrong) {
      SCOPED_TRACE(wrong);
      draft_from(engine, prompt.size(), plain, wrong);
      reply_to(engine, prompt, 16);
      const std::vector<int64_t> accepted = engine.loop().statistics().accepted_tokens;
      EXPECT_TRUE(wrong == 0 || accepted[wrong - 1] > 0);
    }
  }
}

TEST_P(RecurrentState, PreemptedRequestsStartAgainWithOrWithoutASnapshot) {
  for (const bool caches : {false, true}) {
    Engine engine(hybrid(), {.device = device(),
                             .max_num_batched_tokens = 24,
                             .enable_prefix_caching = caches,
                             .num_gpu_blocks_override = 7,
                             .speculative_config = SpeculationOptions{3, 1}});
    std::vector<Prompt> prompts;
    for (int64_t index = 0; index < 4; ++index) {
      prompts.push_back({random_prompt(3 + 4 * index, index), reply_of(40)});
      prompts.back().parameters.logit_bias = {{10, 9}, {11, 9}};  // so that prompt lookup finds drafts
    }
    generate_checked(engine, prompts);
    EXPECT_GT(engine.loop().statistics().preemptions, 0);
    EXPECT_GT(engine.loop().statistics().accepted_tokens.front(), 0);
  }
}

NYBBLE_ON_EVERY_BACKEND(RecurrentState);

}  // namespace
}  // namespace nybble::test
