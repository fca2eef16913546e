#include "nybble/engine/scheduler.h"

#include <numeric>
#include <random>

#include "tests/scheduling/fake_runner.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

struct SchedulerTest : testing::Test {
  RequestId add(Request request) {
    scheduler.add(next_id, std::move(request));
    return next_id++;
  }

  std::vector<RequestOutput> step() {
    return scheduler.launch_step(runner) ? scheduler.finish_step(runner) : std::vector<RequestOutput>();
  }

  int64_t cached_tokens_of(Request request) {
    add(std::move(request));
    int64_t cached_tokens = -1;
    while (!scheduler.is_idle()) {
      for (const RequestOutput& output : step()) cached_tokens = output.cached_tokens;
    }
    return cached_tokens;
  }

  PagePool pool{8};
  Scheduler scheduler{{{.tokens = 10, .sequences = 2}, kFakeVocabulary, true}, pool};
  FakeRunner runner;
  RequestId next_id = 0;
};

TEST_F(SchedulerTest, AnIdleSchedulerLaunchesNothing) { EXPECT_FALSE(scheduler.launch_step(runner)); }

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

TEST_F(SchedulerTest, WholePagesAreReusedUnlessTheirLogitsAreNeeded) {
  EXPECT_EQ(cached_tokens_of(request_of(40, 1)), 0);
  EXPECT_EQ(cached_tokens_of(request_of(35, 1)), 32);
  EXPECT_EQ(cached_tokens_of(request_of(32, 1)), 16);
  Request scored = request_of(40, 1);
  scored.prompt_logprobs = 0;
  EXPECT_EQ(cached_tokens_of(scored), 0);
  pool.forget_prefixes();
  EXPECT_EQ(cached_tokens_of(request_of(40, 1)), 0);
}

TEST_F(SchedulerTest, TheLeastRecentlyUsedPrefixIsEvictedFromItsEnd) {
  for (const uint64_t seed : {1, 2, 1, 3}) cached_tokens_of(request_of(3 * kPageTokens + 1, 1, seed));
  EXPECT_EQ(std::ssize(pool.find(request_of(60, 1, 1).prompt).pages), 3);
  EXPECT_EQ(std::ssize(pool.find(request_of(60, 1, 2).prompt).pages), 1);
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
  EXPECT_EQ(pool.available(), pool.capacity());
}

// Adds, cancels and steps at random, with one step open or none.
class RandomWorkload {
 public:
  explicit RandomWorkload(uint64_t seed) : random_(seed) {}

  EngineStatistics run() {
    for (int turn = 0; turn < 150; ++turn) {
      if (one_in(4)) add();
      if (one_in(20)) cancel(between(0, next_id_));
      step();
    }
    for (int turn = 0; turn < 10'000 && !scheduler_.is_idle(); ++turn) step();
    EXPECT_THAT(expected_, IsEmpty());
    EXPECT_EQ(pool_.available(), pool_.capacity());
    return scheduler_.statistics();
  }

 private:
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  int32_t any_token() { return static_cast<int32_t>(between(0, kFakeVocabulary - 1)); }

  // Some prompts carry on from an earlier reply, as in a chat. The longest request just fits the least pool.
  void add() {
    Request request = request_of(between(1, 40), between(1, 25), between(0, 2));
    if (one_in(4) && !last_dialogue_.empty()) {
      request.prompt = last_dialogue_;
      request.final_length = between(std::ssize(last_dialogue_) + 1, 65);
    }
    if (one_in(4)) request.prompt.at(between(0, std::ssize(request.prompt) - 1)) = any_token();
    request.sampling.seed = between(0, 2);
    request.stop_tokens = {any_token()};
    if (one_in(3)) request.sampling.top_logprobs = 0;
    if (one_in(4)) request.prompt_logprobs = 0;
    if (one_in(4)) request.penalties.repetition = 2;
    if (one_in(4)) request.penalties.frequency = 1;
    if (one_in(4)) request.biases = {{.token = any_token(), .bias = 3}};

    const RequestOutput& output = expected_[next_id_] = output_alone(request);
    last_dialogue_ = request.prompt;
    last_dialogue_.insert(last_dialogue_.end(), output.tokens.begin(), output.tokens.end() - 1);
    scheduler_.add(next_id_++, request);
  }

  void cancel(RequestId id) {
    scheduler_.cancel(id);
    expected_.erase(id);
  }

  void step() {
    const bool leaves_one_open = scheduler_.launch_step(runner_) && !one_in(8);
    EXPECT_LE(std::ssize(runner_.run_lengths), limits_.sequences);
    EXPECT_LE(std::reduce(runner_.run_lengths.begin(), runner_.run_lengths.end()), limits_.tokens);
    EXPECT_THAT(runner_.run_lengths, testing::Each(testing::Gt(0)));
    while (scheduler_.open_steps() > (leaves_one_open ? 1 : 0)) {
      for (const RequestOutput& output : scheduler_.finish_step(runner_)) check(output);
    }
    if (scheduler_.open_steps() == 0 && one_in(4)) scheduler_.make_room(between(0, pool_.capacity()));
  }

  void check(const RequestOutput& output) {
    ASSERT_TRUE(expected_.contains(output.request));
    const auto [entry, is_new] = received_.try_emplace(output.request, output);
    if (!is_new) entry->second.append(output);
    if (output.finish_reason) expect_same_output(entry->second, expected_.extract(output.request).mapped());
  }

  std::mt19937_64 random_;
  int64_t sequences_ = between(1, 6);
  StepLimits limits_{.tokens = sequences_ + between(0, 30), .sequences = sequences_};
  PagePool pool_{between(4, 14)};
  Scheduler scheduler_{{limits_, kFakeVocabulary, !one_in(4)}, pool_};
  FakeRunner runner_;
  RequestId next_id_ = 0;
  std::vector<int32_t> last_dialogue_;
  std::map<RequestId, RequestOutput> expected_;
  std::map<RequestId, RequestOutput> received_;
};

TEST(SchedulerProperty, EveryRequestGetsWhatItWouldAloneAndEveryPageComesBack) {
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const EngineStatistics statistics = RandomWorkload(seed).run();
    preemptions += statistics.preemptions;
    cached_tokens += statistics.cached_prompt_tokens;
  }
  EXPECT_GT(preemptions, 1000);
  EXPECT_GT(cached_tokens, 1000 * kPageTokens);
}

}  // namespace
}  // namespace nybble::test
