#include "nybble/core/error.h"
#include "nybble/scheduling/scheduler.h"
#include "tests/scheduling/fake_runner.h"
#include "tests/scheduling/scripted_drafter.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;
using testing::SizeIs;

struct DraftingTest : testing::Test {
  DraftingTest() {
    scheduler.use_drafter(std::make_shared<ScriptedDrafter>([this](const DraftRequest& asked) {
      const Request& request = requests.at(asked.request);
      Draft draft = right_draft(asked, request.prompt.size(), output_alone(request).tokens);
      spoil(draft);
      return draft;
    }));
  }

  void add(const Request& request) {
    scheduler.add(std::ssize(requests), request);
    requests.push_back(request);
  }

  std::vector<RequestOutput> step() {
    EXPECT_TRUE(launch_step(scheduler, runner));
    return scheduler.finish_step(runner);
  }

  static void make_wrong(int32_t& token) { token = (token + 1) % kFakeVocabulary; }

  StatePools pools = pools_of(3);
  Scheduler scheduler{{{.tokens = 40, .sequences = 3, .draft_tokens = 15}, kFakeVocabulary, true}, pools};
  FakeRunner runner;
  std::vector<Request> requests;
  std::function<void(Draft&)> spoil = [](Draft&) {};
};

TEST_F(DraftingTest, AStepGivesTheAcceptedTokensAndOneMore) {
  spoil = [](Draft& draft) { make_wrong(draft.at(2)); };
  add(request_of(3, 30));
  step();
  EXPECT_THAT(step().at(0).tokens, SizeIs(3));
  EXPECT_THAT(runner.run_lengths, ElementsAre(16));
  const EngineStatistics statistics = scheduler.statistics();
  EXPECT_EQ(statistics.output_tokens, 4);
  EXPECT_EQ(statistics.drafts, 1);
  EXPECT_EQ(statistics.draft_tokens, 15);
  EXPECT_THAT(std::span(statistics.accepted_tokens).first(3), ElementsAre(1, 1, 0));
}

TEST_F(DraftingTest, RejectedTokensKeepNoPageAndReachNoCache) {
  Draft rejected;
  spoil = [&](Draft& draft) {
    make_wrong(draft.front());
    rejected = draft;
  };
  add(request_of(10, 30));
  std::vector<int32_t> tokens = requests[0].prompt;
  tokens.push_back(step().at(0).tokens.at(0));
  step();
  EXPECT_EQ(scheduler.statistics().kv_pages_in_use, 1);
  scheduler.cancel(0);
  tokens.insert(tokens.end(), rejected.begin(), rejected.end());
  EXPECT_THAT(pools.find(tokens).pages, SizeIs(0));
}

TEST_F(DraftingTest, ADraftEndsWhereTheRequestMust) {
  add(request_of(3, 5));
  step();
  EXPECT_EQ(step().at(0).finish_reason, FinishReason::kLength);
  EXPECT_THAT(runner.run_lengths, ElementsAre(4));
}

TEST_F(DraftingTest, ADraftTakesOnlyFreePages) {
  add(request_of(12, 30));
  add(request_of(12, 30, 1));
  step();
  const std::vector<RequestOutput> outputs = step();
  EXPECT_THAT(outputs.at(0).tokens, SizeIs(16));
  EXPECT_THAT(outputs.at(1).tokens, SizeIs(4));
  EXPECT_EQ(scheduler.statistics().preemptions, 0);
}

TEST_F(DraftingTest, BadLogitsMatterOnlyAfterAcceptedTokens) {
  runner.first_bad_draw = 2;
  spoil = [](Draft& draft) { make_wrong(draft.at(1)); };
  add(request_of(3, 30));
  step();
  EXPECT_FALSE(step().at(0).finish_reason);
  spoil = [](Draft&) {};
  const RequestOutput output = step().at(0);
  EXPECT_THAT(output.tokens, SizeIs(2));
  EXPECT_EQ(output.finish_reason, FinishReason::kError);
  EXPECT_EQ(pools.pages(0).held(), 0);
}

TEST_F(DraftingTest, ATokenOutsideTheVocabularyNeverReachesTheRunner) {
  spoil = [](Draft& draft) { draft.front() = kFakeVocabulary; };
  add(request_of(3, 30));
  step();
  EXPECT_THAT([&] { step(); }, testing::ThrowsMessage<Error>(testing::HasSubstr("proposed token id 50")));
}

TEST(Drafting, StopsWhileWholeDraftsWouldNotFitAStep) {
  StatePools pools = pools_of(9);
  Scheduler scheduler({{.tokens = 11, .sequences = 3, .draft_tokens = 3}, kFakeVocabulary}, pools);
  scheduler.use_drafter(std::make_shared<ScriptedDrafter>([](const DraftRequest&) { return Draft(3); }));
  FakeRunner runner;
  const auto runs_of_next_step = [&] {
    launch_step(scheduler, runner);
    scheduler.finish_step(runner);
    return runner.run_lengths;
  };
  for (RequestId id = 0; id < 3; ++id) scheduler.add(id, request_of(1, 20));
  EXPECT_THAT(runs_of_next_step(), ElementsAre(1, 1, 1));
  EXPECT_FALSE(scheduler.is_drafting());
  scheduler.cancel(2);
  EXPECT_THAT(runs_of_next_step(), ElementsAre(4, 4));
}

}  // namespace
}  // namespace nybble::test
