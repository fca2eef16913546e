#include "nybble/scheduling/scheduler.h"

#include "tests/scheduling/fake_runner.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;

// With room for two sequences and ten tokens a step, unless `limits` say otherwise.
struct Bench {
  explicit Bench(const std::vector<StateKind>& kinds = {}, const StateCapacity& capacity = {{8}},
                 StepLimits limits = {.tokens = 10, .sequences = 2})
      : pools(StateLayout(kinds), capacity),
        scheduler({limits, kFakeVocabulary, true}, pools),
        runner(true, pools.layout()) {}

  RequestId add(Request request, std::optional<RequestId> group = std::nullopt) {
    scheduler.add(next_id, std::move(request), group);
    return next_id++;
  }

  std::vector<RequestOutput> step() {
    return launch_step(scheduler, runner) ? scheduler.finish_step(runner) : std::vector<RequestOutput>();
  }

  // The requests that got a token from one more step.
  std::vector<RequestId> advanced() {
    std::vector<RequestId> ids;
    for (const RequestOutput& output : step()) ids.push_back(output.request);
    return ids;
  }

  int64_t cached_tokens_of(Request request) {
    add(std::move(request));
    int64_t cached_tokens = -1;
    while (!scheduler.is_idle()) {
      for (const RequestOutput& output : step()) cached_tokens = output.cached_tokens;
    }
    return cached_tokens;
  }

  StatePools pools;
  Scheduler scheduler;
  FakeRunner runner;
  RequestId next_id = 0;
};

struct SchedulerTest : testing::Test, Bench {};

TEST_F(SchedulerTest, AnIdleSchedulerLaunchesNothing) { EXPECT_FALSE(launch_step(scheduler, runner)); }

TEST_F(SchedulerTest, ALongPromptIsReadInChunksBesideADecodingRequest) {
  add(request_of(3, 9));
  add(request_of(20, 9));
  EXPECT_EQ(step().size(), 1);
  EXPECT_THAT(runner.run_lengths, ElementsAre(3, 7));
  EXPECT_EQ(step().size(), 1);
  EXPECT_THAT(runner.run_lengths, ElementsAre(1, 9));
  EXPECT_EQ(step().size(), 2);
  EXPECT_THAT(runner.run_lengths, ElementsAre(1, 4));
}

TEST(LongSteps, AreOnlyForAPromptThatRunsAlone) {
  Bench bench({}, {{16}}, {.tokens = 30, .sequences = 2, .most_shared_tokens = 10});
  const RequestId first = bench.add(request_of(34, 9));
  bench.add(request_of(70, 9, 1));
  bench.step();
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(30));
  bench.step();
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(4, 6));
  bench.step();
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(1, 9));
  bench.scheduler.cancel(first);
  bench.step();
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(30));
}

TEST_F(SchedulerTest, ASmallRequestDoesNotOvertakeOneThatWaitsForPages) {
  const RequestId first = add(request_of(1, 80));
  add(request_of(7 * kPageTokens, 2, 1));
  add(request_of(3, 1));
  step();
  EXPECT_THAT(runner.run_lengths, ElementsAre(1));
  scheduler.cancel(first);
  step();
  EXPECT_THAT(runner.run_lengths, ElementsAre(10));
}

TEST_F(SchedulerTest, TheNewestRequestYieldsWhenPagesRunOut) {
  const RequestId oldest = add(request_of(1, 100));
  add(request_of(1, 100, 1));
  for (int turn = 0; turn < 4 * kPageTokens; ++turn) EXPECT_EQ(step().size(), 2);
  EXPECT_THAT(step(), ElementsAre(testing::Field(&RequestOutput::request, oldest)));
  EXPECT_EQ(scheduler.statistics().preemptions, 1);
  EXPECT_EQ(scheduler.statistics().waiting, 1);
}

TEST_F(SchedulerTest, AGroupWithEveryPlaceGivesOneUpAtOnce) {
  for (int choice = 0; choice < 50; ++choice) add(request_of(1, 20), 0);
  EXPECT_THAT(advanced(), ElementsAre(0, 1));
  const RequestId late = add(request_of(1, 3));
  const RequestId later = add(request_of(1, 1));
  for (int turn = 0; turn < 3; ++turn) EXPECT_THAT(advanced(), ElementsAre(0, late));
  EXPECT_THAT(advanced(), ElementsAre(0, later));
  EXPECT_THAT(advanced(), ElementsAre(0, 1));
  EXPECT_EQ(scheduler.statistics().preemptions, 1);
}

TEST(Scheduler, AGroupWithEveryPageGivesSomeUp) {
  Bench bench({}, {{9}}, {.tokens = 200, .sequences = 4});
  for (int choice = 0; choice < 3; ++choice) bench.add(request_of(3 * kPageTokens + 1, 10, choice), 0);
  EXPECT_THAT(bench.advanced(), ElementsAre(0, 1));
  const RequestId late = bench.add(request_of(1, 3));
  EXPECT_THAT(bench.advanced(), ElementsAre(0, late));
}

// `tokens` of a shared start, and then a question of its own.
Request chat_of(int64_t tokens, uint64_t question) {
  Request request = request_of(tokens, 41);
  std::ranges::copy(request_of(40, 0, question).prompt, std::back_inserter(request.prompt));
  return request;
}

TEST(Scheduler, AWindowNeedsFewPagesAndKeepsThoseThatAHitIsLikelyToNeed) {
  Bench bench({Rows{2}, Rows{.row_bytes = 1, .window = 20}}, {{100, 12}});
  EXPECT_EQ(bench.cached_tokens_of(chat_of(400, 1)), 0);
  EXPECT_EQ(bench.cached_tokens_of(request_of(300, 1, 9)), 0);  // passes through the whole pool
  EXPECT_EQ(bench.cached_tokens_of(chat_of(400, 1)), 432);
  EXPECT_EQ(bench.cached_tokens_of(chat_of(200, 2)), 0);  // finds where chats part
  EXPECT_EQ(bench.cached_tokens_of(chat_of(200, 3)), 192);
}

TEST(Scheduler, ARequestThatEndsWithItsPromptKeepsOnlyItsLastWindow) {
  Bench bench({Rows{2}, Rows{.row_bytes = 1, .window = 20}}, {{100, 16}}, {.tokens = 100, .sequences = 1});
  for (const int64_t cached_tokens : {0, 96}) {
    for (uint64_t seed = 0; seed < 4; ++seed)
      EXPECT_EQ(bench.cached_tokens_of(request_of(100, 1, seed)), cached_tokens);
  }
}

TEST(Scheduler, OldConversationsLeaveRoomForTheWindowsOfANewPrefix) {
  Bench bench({Rows{2}, Rows{.row_bytes = 1, .window = 20}}, {{1000, 160}}, {.tokens = 32, .sequences = 1});
  for (uint64_t seed = 100; seed < 200; ++seed) bench.cached_tokens_of(request_of(40, 1, seed));
  EXPECT_EQ(bench.cached_tokens_of(request_of(300, 1, 1)), 0);
  EXPECT_EQ(bench.cached_tokens_of(request_of(170, 1, 1)), 160);
}

TEST(Scheduler, WindowsTakeThePagesThatShortContextsLeave) {
  Bench bench({Rows{1}, Rows{.row_bytes = 1, .window = 20}}, {{100, 4}}, {.tokens = 100, .sequences = 20});
  for (uint64_t seed = 0; seed < 13; ++seed) bench.add(request_of(3, 9, seed));
  EXPECT_EQ(bench.advanced().size(), 13);
  EXPECT_EQ(bench.scheduler.statistics().state_usage, 0.25);
}

TEST(Scheduler, ALongPromptWaitsForThePagesOfItsLaterChunks) {
  // The first request leaves 25 pages. The second's first chunk takes 22, and its later ones up to 30.
  Bench bench({Rows{1}, Rows{.row_bytes = 1, .window = 100}}, {{23, 10}}, {.tokens = 32, .sequences = 2});
  bench.add(request_of(49, 14));
  bench.add(request_of(320, 1, 1));
  for (int turn = 0; turn < 30; ++turn) bench.step();
  EXPECT_TRUE(bench.scheduler.is_idle());
  EXPECT_EQ(bench.scheduler.statistics().preemptions, 0);
}

TEST(Scheduler, PagesBehindAWindowGiveWayToCachedContexts) {
  Bench bench({Rows{1}, Rows{.row_bytes = 1, .window = 20}}, {{130, 10}}, {.tokens = 32, .sequences = 1});
  for (const int64_t cached_tokens : {0, 384}) {
    for (uint64_t seed = 0; seed < 4; ++seed)
      EXPECT_EQ(bench.cached_tokens_of(request_of(390, 1, seed)), cached_tokens);
  }
}

TEST(Scheduler, ShortConversationsKeepTheirWindowsAsLongAsTheirContexts) {
  Bench bench({Rows{1}, Rows{.row_bytes = 1, .window = 20}}, {{130, 10}}, {.tokens = 32, .sequences = 1});
  for (uint64_t seed = 0; seed < 100; ++seed) bench.cached_tokens_of(request_of(70, 1, seed));
  for (uint64_t seed = 99; seed >= 85; --seed) EXPECT_EQ(bench.cached_tokens_of(request_of(70, 1, seed)), 64);
}

TEST(Scheduler, PagesAreNotPooledBesideSlots) {
  std::vector<StateKind> kinds = {Rows{1}, Rows{.row_bytes = 1, .window = 20}};
  EXPECT_TRUE(StateLayout(kinds).pools_pages());
  kinds.emplace_back(Slot{1});
  EXPECT_FALSE(StateLayout(kinds).pools_pages());
}

TEST(Scheduler, BesideCompressedRowsAChatResumesAtItsLastLongPageWithOnlyAFewShortOnes) {
  Bench bench({Rows{.row_bytes = 1, .ratio = 4, .page_tokens = 128}, Rows{.row_bytes = 1, .window = 128},
               Rows{.row_bytes = 1, .window = 8}},
              {{20, 40, 12}}, {.tokens = 32, .sequences = 1});
  const Request first = request_of(300, 200);
  Request next = first;
  std::ranges::copy(output_alone(first).tokens, std::back_inserter(next.prompt));
  next.final_length = 501;
  EXPECT_EQ(bench.cached_tokens_of(first), 0);
  EXPECT_EQ(bench.cached_tokens_of(next), 384);
  EXPECT_EQ(bench.cached_tokens_of(request_of(300, 1)), 256);
}

TEST(Scheduler, ASlotResumesOnlyWhereASnapshotWasLeft) {
  Bench bench({Rows{1}, Slot{1}}, {{100}, 6}, {.tokens = 200, .sequences = 2});
  EXPECT_EQ(bench.cached_tokens_of(chat_of(100, 1)), 0);
  EXPECT_EQ(bench.scheduler.statistics().steps, 1) << "a snapshot took a step";
  EXPECT_EQ(bench.cached_tokens_of(chat_of(100, 1)), 128);
  EXPECT_EQ(bench.cached_tokens_of(chat_of(100, 2)), 0);  // finds where chats part
  EXPECT_EQ(bench.cached_tokens_of(chat_of(100, 3)), 96);
}

TEST(Scheduler, ATurnThatPartsAnywhereInTheLastReplyFindsNearlyAllThatTheyShare) {
  Bench bench({Rows{1}, Slot{1}}, {{1000}, 200}, {.tokens = 2000, .sequences = 2});
  const Request first = request_of(700, 800);
  Request next = first;
  std::ranges::copy(output_alone(first).tokens, std::back_inserter(next.prompt));
  bench.cached_tokens_of(first);
  for (int64_t shared = 1499; shared >= 696; shared -= 11) {
    const auto cached =
        std::ssize(bench.pools.find(std::span(next.prompt).first(shared)).pages) * kPageTokens;
    EXPECT_GE(100 * cached, 95 * shared) << shared;
  }
}

TEST(Scheduler, ALongReplyDoesNotPushOutOtherSnapshots) {
  Bench bench({Rows{1}, Slot{1}}, {{1000}, 7}, {.tokens = 200, .sequences = 1});
  bench.cached_tokens_of(request_of(110, 1, 1));
  bench.cached_tokens_of(request_of(30, 400, 2));
  EXPECT_EQ(bench.cached_tokens_of(request_of(110, 1, 1)), 96);
}

// As with Qwen3.5: replies open with a reasoning block, which the history keeps until the user next asks.
TEST(Scheduler, ALongToolLoopDoesNotPushOutTheSnapshotsBeforeIt) {
  constexpr int32_t kEnd = 0;
  const std::vector<int32_t> assistant = {1, 2, 3};
  const std::vector<int32_t> thinking = {1, 2, 3, 4, 5};
  const auto extended = [&](Request chat, const std::vector<int32_t>& header, int64_t length, int32_t word) {
    std::ranges::copy(header, std::back_inserter(chat.prompt));
    chat.prompt.insert(chat.prompt.end(), length, word);
    chat.prompt.push_back(kEnd);
    return chat;
  };
  Bench bench({Rows{1}, Slot{1}}, {{1000}, 8}, {.tokens = 2000, .sequences = 1});
  const auto cached_tokens_of = [&](Request chat) {
    std::ranges::copy(thinking, std::back_inserter(chat.prompt));
    chat.final_length = std::ssize(chat.prompt) + 1;
    chat.stop_tokens = {kEnd};
    return bench.cached_tokens_of(std::move(chat));
  };
  const Request system = extended({}, {}, 39, 10);
  const Request question = extended(extended(extended(system, {}, 39, 11), assistant, 36, 12), {}, 49, 13);
  Request loop = question;
  for (int call = 0; call < 20; ++call) {
    cached_tokens_of(loop);
    loop = extended(extended(loop, thinking, 20, 14), {}, 20, 15);
  }
  EXPECT_EQ(cached_tokens_of(extended(system, {}, 20, 17)), 32);
  EXPECT_EQ(cached_tokens_of(extended(extended(question, assistant, 20, 14), {}, 20, 16)), 160);
}

TEST(Scheduler, ALongDocumentIsResumedFromItsLastWholeStep) {
  Bench bench({Rows{1}, Slot{1}}, {{1000}, 8}, {.tokens = 300, .sequences = 1});
  EXPECT_EQ(bench.cached_tokens_of(chat_of(1000, 1)), 0);
  EXPECT_EQ(bench.cached_tokens_of(chat_of(1000, 2)), 896);
}

TEST(Scheduler, TheChoicesOfALongPromptWaitAStepForItsSnapshot) {
  Bench bench({Rows{1}, Slot{1}}, {{1000}, 8}, {.tokens = 2000, .sequences = 3});
  for (int choice = 0; choice < 3; ++choice) bench.add(request_of(600, 5), 0);
  EXPECT_THAT(bench.advanced(), ElementsAre(0));
  EXPECT_THAT(bench.advanced(), ElementsAre(0, 1, 2));
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(1, 8, 8));
}

TEST(Scheduler, UsageIsThatOfTheFullestPool) {
  Bench slots({Rows{1}, Slot{1}}, {{100}, 6});
  Bench windows({Rows{2}, Rows{.row_bytes = 1, .window = 20}}, {{100, 2}});
  for (Bench* bench : {&slots, &windows}) {
    bench->add(request_of(3, 9));
    bench->step();
    EXPECT_EQ(bench->scheduler.statistics().state_usage, 0.5);
  }
}

TEST_F(SchedulerTest, OnlyRequestsOfOneScopeSharePages) {
  const auto in_scope = [](const char* scope) {
    Request request = request_of(40, 1);
    request.cache_scope = scope;
    return request;
  };
  EXPECT_EQ(cached_tokens_of(in_scope("one")), 0);
  EXPECT_EQ(cached_tokens_of(in_scope("other")), 0);
  EXPECT_EQ(cached_tokens_of(in_scope("")), 0);
  EXPECT_EQ(cached_tokens_of(in_scope("one")), 32);
}

TEST(Scheduler, ALoneTokenSharesThePageThatItFillsOnlyWithLaterSteps) {
  Bench bench({}, {{8}}, {.tokens = kPageTokens - 1, .sequences = 3});
  bench.add(request_of(kPageTokens, 5));
  bench.step();
  bench.add(request_of(kPageTokens + 1, 5));
  bench.step();
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(1, kPageTokens - 2));
  bench.add(request_of(kPageTokens + 1, 5));
  bench.step();
  EXPECT_THAT(bench.runner.run_lengths, ElementsAre(1, 1, 3));
}

TEST_F(SchedulerTest, WholePagesAreReusedUnlessTheirLogitsAreNeeded) {
  EXPECT_EQ(cached_tokens_of(request_of(40, 1)), 0);
  EXPECT_EQ(cached_tokens_of(request_of(35, 1)), 32);
  EXPECT_EQ(cached_tokens_of(request_of(32, 1)), 16);
  Request scored = request_of(40, 1);
  scored.prompt_logprobs = 0;
  EXPECT_EQ(cached_tokens_of(scored), 0);
  pools.forget_prefixes();
  EXPECT_EQ(cached_tokens_of(request_of(40, 1)), 0);
}

TEST_F(SchedulerTest, TheLeastRecentlyUsedPrefixIsEvictedFromItsEnd) {
  for (const uint64_t seed : {1, 2, 1, 3}) cached_tokens_of(request_of(3 * kPageTokens + 1, 1, seed));
  EXPECT_EQ(std::ssize(pools.find(request_of(60, 1, 1).prompt).pages), 3);
  EXPECT_EQ(std::ssize(pools.find(request_of(60, 1, 2).prompt).pages), 1);
}

TEST_F(SchedulerTest, NamesWhyARequestFinished) {
  const auto finish = [&](int32_t token) {
    Request request = request_of(2, 1);
    request.stop_tokens = {7};
    runner.forced_token = token;
    add(request);
    return step().at(0).finish_reason;
  };
  EXPECT_EQ(finish(7), FinishReason::kStop);
  EXPECT_EQ(finish(8), FinishReason::kLength);
  EXPECT_EQ(finish(kNoToken), FinishReason::kError);
  EXPECT_EQ(pools.pages(0).available(), pools.pages(0).capacity());
}

}  // namespace
}  // namespace nybble::test
