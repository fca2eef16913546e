#include "nybble/engine/scheduler.h"

#include <map>
#include <numeric>
#include <random>

#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

int32_t next_token(std::span<const int32_t> history, uint64_t seed) {
  for (const int32_t token : history) seed = random_bits(seed, token);
  return static_cast<int32_t>(seed % 50);
}

// Keeps token ids where a real runner keeps keys and values, and draws from a hash of all that it reads back.
// So a shared page, a lost chunk or a wrong position changes the output.
class FakeRunner : public Runner {
 public:
  void run(std::span<const SequenceRun> runs, std::span<int32_t> next_tokens) override {
    if (std::exchange(fail_once, false)) fail("the device failed");
    run_lengths.clear();
    for (const SequenceRun& run : runs) {
      run_lengths.push_back(std::ssize(run.tokens));
      int64_t position = run.first_position;
      for (const int32_t token : run.tokens) slot(run, position++) = token;
    }
    for (size_t index = 0; index < runs.size(); ++index) {
      if (!runs[index].sampling) continue;
      std::vector<int32_t> history(runs[index].end_position());
      for (int64_t position = 0; int32_t & token : history) token = slot(runs[index], position++);
      next_tokens[index] = forced_token.value_or(next_token(history, runs[index].sampling->seed));
    }
  }

  std::vector<int64_t> run_lengths;  // of the last step
  std::optional<int32_t> forced_token;
  bool fail_once = false;

 private:
  int32_t& slot(const SequenceRun& run, int64_t position) {
    require(position / kPageTokens < std::ssize(run.pages), "a run is longer than its pages");
    return cache_[int64_t{run.pages[position / kPageTokens]} * kPageTokens + position % kPageTokens];
  }

  std::map<int64_t, int32_t> cache_;
};

Request request_of(int64_t prompt_length, int64_t max_tokens, uint64_t seed = 0) {
  const std::vector<int64_t> prompt = random_prompt(prompt_length, seed);
  return {{prompt.begin(), prompt.end()}, prompt_length + max_tokens, {.seed = seed}};
}

// What a request gives with no scheduler at all.
std::vector<int32_t> output_alone(Request request) {
  std::vector<int32_t> output;
  do {
    output.push_back(next_token(request.tokens, random_bits(request.sampling.seed, request.tokens.size())));
    request.tokens.push_back(output.back());
  } while (std::ssize(request.tokens) < request.final_length &&
           std::ranges::count(request.stop_tokens, output.back()) == 0);
  return output;
}

struct SchedulerTest : testing::Test {
  PagePool pool{8};
  Scheduler scheduler{{.tokens = 10, .sequences = 2}, pool};
  FakeRunner runner;
};

TEST_F(SchedulerTest, AnIdleStepDoesNotCallTheRunner) {
  runner.fail_once = true;
  EXPECT_THAT(scheduler.step(runner), IsEmpty());
}

TEST_F(SchedulerTest, ALongPromptIsReadInChunksBesideADecodingRequest) {
  scheduler.add(request_of(3, 9));
  scheduler.add(request_of(20, 9));
  EXPECT_EQ(scheduler.step(runner).size(), 1);
  EXPECT_THAT(runner.run_lengths, ElementsAre(3, 7));
  EXPECT_EQ(scheduler.step(runner).size(), 1);
  EXPECT_THAT(runner.run_lengths, ElementsAre(1, 9));
  EXPECT_EQ(scheduler.step(runner).size(), 2);
  EXPECT_THAT(runner.run_lengths, ElementsAre(1, 4));
}

TEST_F(SchedulerTest, ASmallRequestDoesNotOvertakeOneThatWaitsForPages) {
  const RequestId first = scheduler.add(request_of(1, 80));
  scheduler.add(request_of(2, 80));
  scheduler.add(request_of(3, 1));
  scheduler.step(runner);
  EXPECT_THAT(runner.run_lengths, ElementsAre(1));
  scheduler.cancel(first);
  scheduler.step(runner);
  EXPECT_THAT(runner.run_lengths, ElementsAre(2, 3));
}

TEST_F(SchedulerTest, TheLastTokenNeedsNoPage) {
  scheduler.add(request_of(8 * kPageTokens, 1));
  EXPECT_THAT([&] { scheduler.add(request_of(8 * kPageTokens, 2)); }, refuses_with("can never fit"));
}

TEST_F(SchedulerTest, NamesWhyARequestFinished) {
  const auto finish = [&](int32_t token) {
    Request request = request_of(2, 1);
    request.stop_tokens = {7};
    runner.forced_token = token;
    scheduler.add(request);
    return scheduler.step(runner).at(0).finish_reason;
  };
  EXPECT_EQ(finish(7), FinishReason::kStop);
  EXPECT_EQ(finish(8), FinishReason::kLength);
  EXPECT_EQ(finish(kNoToken), FinishReason::kError);
  EXPECT_EQ(pool.available(), pool.capacity());
}

// Adds, cancels and steps at random, with a runner that sometimes throws.
class RandomWorkload {
 public:
  explicit RandomWorkload(uint64_t seed) : random_(seed) {}

  void run() {
    for (int turn = 0; turn < 150; ++turn) {
      if (between(0, 3) == 0) add();
      if (between(0, 19) == 0) cancel(between(0, next_id_));
      step();
    }
    for (int turn = 0; turn < 10'000 && scheduler_.has_requests(); ++turn) step();
    EXPECT_THAT(unsent_, IsEmpty());
    EXPECT_EQ(pool_.available(), pool_.capacity());
  }

 private:
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  void add() {
    Request request = request_of(between(1, 40), between(1, 24), random_());
    request.stop_tokens = {static_cast<int32_t>(between(0, 49))};
    unsent_[next_id_] = output_alone(request);
    EXPECT_EQ(scheduler_.add(request), next_id_++);
  }

  void cancel(RequestId id) {
    scheduler_.cancel(id);
    unsent_.erase(id);
  }

  void step() {
    if (!scheduler_.has_requests()) return;
    if (between(0, 29) == 0) {
      runner_.fail_once = true;
      EXPECT_THROW(scheduler_.step(runner_), Error);
    }
    for (const TokenEvent& event : scheduler_.step(runner_)) check(event);
    EXPECT_LE(std::ssize(runner_.run_lengths), limits_.sequences);
    EXPECT_LE(std::reduce(runner_.run_lengths.begin(), runner_.run_lengths.end()), limits_.tokens);
    EXPECT_THAT(runner_.run_lengths, testing::Each(testing::Gt(0)));
  }

  void check(const TokenEvent& event) {
    std::vector<int32_t>& unsent = unsent_.at(event.request);
    EXPECT_EQ(event.token, unsent.at(0));
    unsent.erase(unsent.begin());
    EXPECT_EQ(event.finish_reason.has_value(), unsent.empty());
    if (unsent.empty()) unsent_.erase(event.request);
  }

  std::mt19937_64 random_;
  int64_t sequences_ = between(1, 6);
  StepLimits limits_{.tokens = sequences_ + between(0, 30), .sequences = sequences_};
  PagePool pool_{between(4, 20)};
  Scheduler scheduler_{limits_, pool_};
  FakeRunner runner_;
  RequestId next_id_ = 0;
  std::map<RequestId, std::vector<int32_t>> unsent_;
};

TEST(SchedulerProperty, EveryRequestGetsWhatItWouldAloneAndEveryPageComesBack) {
  for (uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomWorkload(seed).run();
  }
}

}  // namespace
}  // namespace nybble::test
