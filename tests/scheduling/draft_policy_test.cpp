#include "nybble/scheduling/draft_policy.h"

#include <cmath>

#include "tests/scheduling/fake_runner.h"

namespace nybble::test {
namespace {

constexpr int64_t kLongest = 3;

// As in a MoE model: a drafted token costs half a step at one sequence, and a fifth once most experts are
// awake.
double step_cost(int64_t sequences, int64_t draft_tokens) {
  return 1 + (sequences < 32 ? 0.5 : 0.2) * static_cast<double>(draft_tokens);
}

struct DraftPolicyTest : testing::Test {
  // Tokens for the time, over those of plain decoding.
  double gain(double acceptance, int64_t steps, int64_t sequences = 1) {
    double tokens = 0;
    double time = 0;
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t length = policy.next_length(sequences, kLongest);
      time += step_cost(sequences, length);
      for (int64_t sequence = 0; sequence < sequences; ++sequence, ++tokens) {
        for (int64_t place = 0; place < length; ++place, ++tokens) {
          const bool is_accepted = random_unit(1, ++draws) < acceptance;
          policy.note_verdict(place, is_accepted);
          if (!is_accepted) break;
        }
      }
    }
    return tokens / static_cast<double>(sequences) / time;
  }

  static double best_gain(double acceptance, int64_t sequences = 1) {
    double best = 1;
    double tokens = 1;
    for (int64_t length = 1; length <= kLongest; ++length) {
      tokens += std::pow(acceptance, length);
      best = std::max(best, tokens / step_cost(sequences, length));
    }
    return best;
  }

  DraftPolicy policy{kLongest, step_cost};
  uint64_t draws = 0;
};

TEST_F(DraftPolicyTest, ADrafterThatIsNeverRightCostsLittleFromTheStart) {
  EXPECT_GT(gain(0, 250), 0.98);
  EXPECT_GT(gain(0, 5000), 0.99);
}

TEST_F(DraftPolicyTest, ItComesNearTheBestLengthAsAcceptanceChanges) {
  for (const double acceptance : {0.9, 0.1, 0.75, 0.0, 0.6, 1.0, 0.45}) {
    gain(acceptance, 1000);
    EXPECT_GT(gain(acceptance, 5000), 0.96 * best_gain(acceptance)) << acceptance;
  }
}

TEST_F(DraftPolicyTest, ItRecoversWithinAFewHundredSteps) {
  gain(0, 2000);
  gain(0.9, 300);
  EXPECT_GT(gain(0.9, 200), 1.25);
  gain(0, 100);
  EXPECT_GT(gain(0, 200), 0.99);
}

TEST_F(DraftPolicyTest, TheSameAcceptancePaysOnlyAtSomeLoads) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_GT(gain(0.4, 1000), 0.97);
    gain(0.4, 100, 64);
    EXPECT_GT(gain(0.4, 100, 64), 0.98 * best_gain(0.4, 64));
  }
}

TEST(DraftPolicy, WithoutCostsADraftIsAsLongAsItMayBe) {
  DraftPolicy policy(kLongest);
  for (int step = 0; step < 100; ++step) policy.note_verdict(0, false);
  EXPECT_EQ(policy.next_length(1, 2), 2);
}

TEST(ModelDrafts, NoneAreMadeBesideALongPrompt) {
  const StateLayout layout({}, /*lookahead=*/1);
  StatePools pools(layout, {{100}});
  const StepLimits limits{.tokens = 600, .sequences = 2, .draft_tokens = kLongest};
  Scheduler scheduler({limits, kFakeVocabulary}, pools);
  scheduler.use_model_drafter(DraftPolicy(kLongest, [](int64_t, int64_t) { return 1; }));
  FakeRunner runner(true, layout);
  runner.limits = limits;
  const auto step = [&] {
    launch_step(scheduler, runner);
    scheduler.finish_step(runner);
    return runner.run_lengths;
  };
  scheduler.add(0, request_of(5, 50));
  step();
  scheduler.add(1, request_of(1150, 50, 1));
  EXPECT_THAT(step(), testing::ElementsAre(1, 599));
  EXPECT_THAT(step(), testing::ElementsAre(1, 551));
  EXPECT_THAT(step(), testing::ElementsAre(1, 1));
  EXPECT_THAT(step(), testing::ElementsAre(4, 4));
}

// With a slot, and a drafter that has been given up on.
TEST(ModelDrafts, PlainStepsOverlapAndStillLeaveSnapshots) {
  const StateLayout layout(std::array<StateKind, 2>{Rows{.row_bytes = 1}, Slot{1}}, /*lookahead=*/1);
  StatePools pools(layout, layout.capacity(20, {1, 64, 4}));
  const StepLimits limits{.tokens = 64, .sequences = 1, .draft_tokens = kLongest};
  Scheduler scheduler({limits, kFakeVocabulary, true}, pools);
  scheduler.use_model_drafter(DraftPolicy(kLongest, [](int64_t, int64_t tokens) { return 1 + 9 * tokens; }));
  FakeRunner runner(true, layout);
  const auto cached_tokens_of = [&](RequestId id, const Request& request) {
    int64_t cached = 0;
    for (scheduler.add(id, request); !scheduler.is_idle();) {
      const bool launches = launch_step(scheduler, runner);
      EXPECT_FALSE(scheduler.is_drafting());
      if (launches && scheduler.open_steps() == 1) continue;
      for (const RequestOutput& output : scheduler.finish_step(runner)) cached = output.cached_tokens;
    }
    return cached;
  };
  const Request first = request_of(5, 50);
  cached_tokens_of(0, first);
  Request next = request_of(5, 51);
  for (const int32_t token : output_alone(first).tokens) next.prompt.push_back(token);
  EXPECT_EQ(cached_tokens_of(1, next), 48);
  ++next.prompt[48];  // the drafter's row at 47 took that token
  EXPECT_EQ(cached_tokens_of(2, next), 32);
}

}  // namespace
}  // namespace nybble::test
