#include <numeric>
#include <random>

#include "nybble/core/error.h"
#include "tests/scheduling/fake_grammar.h"
#include "tests/scheduling/fake_runner.h"
#include "tests/scheduling/scripted_drafter.h"

namespace nybble::test {
namespace {

using testing::IsEmpty;

// Adds, cancels and steps at random, with one step open or none.
class RandomWorkload {
 public:
  // `drafter` is "none", "host" or "model". `state` is "one_table", "pooled_tables" or "every_kind".
  RandomWorkload(uint64_t seed, std::string_view drafter, std::string_view state)
      : random_(seed),
        draft_tokens_(drafter == "none" ? 0 : between(1, 18)),
        layout_(kinds_of(state), drafter == "model" ? 1 : 0) {
    if (drafter == "host") scheduler_.use_drafter(drafter_);
    if (drafter != "model") return;
    // Costs at random make the length change with the load, and often to 0.
    const auto cost = [this](int64_t, int64_t tokens) { return 3 + tokens * between(0, 4) + between(0, 2); };
    scheduler_.use_model_drafter(one_in(3) ? DraftPolicy(draft_tokens_) : DraftPolicy(draft_tokens_, cost));
    runner_.limits = limits_;
    runner_.wrong_draft_period = between(2, 30);
  }

  EngineStatistics run() {
    for (int turn = 0; turn < 150; ++turn) {
      if (one_in(4)) add();
      if (one_in(20)) cancel(between(0, next_id_));
      step();
    }
    for (int turn = 0; turn < 10'000 && !scheduler_.is_idle(); ++turn) step();
    EXPECT_THAT(expected_, IsEmpty());
    EXPECT_THAT(drafter_->remembered, IsEmpty());
    for (size_t table = 0; table < pools_.tables(); ++table) EXPECT_EQ(pools_.pages(table).held(), 0);
    EXPECT_EQ(pools_.slots().available(), pools_.slots().capacity());
    return scheduler_.statistics();
  }

 private:
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  int32_t any_token() { return static_cast<int32_t>(between(0, kFakeVocabulary - 1)); }

  std::vector<StateKind> kinds_of(std::string_view state) {
    if (state == "one_table") return {};
    if (state == "pooled_tables")
      return {Rows{.row_bytes = 1}, Rows{.row_bytes = 1, .window = between(1, 40)}};
    return {Rows{.row_bytes = 1, .ratio = 4, .page_tokens = one_in(4) ? 32 : 16},
            Rows{.row_bytes = 1, .window = between(1, 8)}, Rows{.row_bytes = 1, .window = between(9, 40)},
            Slot{1}};
  }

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
    if (one_in(4)) request.least_length = between(0, 60);
    if (one_in(8))
      request.bans =
          std::make_shared<TokenBans>(TokenBans{{{any_token()}, {kFakeVocabulary}}, {any_token()}});
    if (one_in(12)) request.bans = std::make_shared<TokenBans>(TokenBans{.repeated_ngram = 2});
    if (one_in(4)) request.grammar = fake_grammar();
    if (one_in(6)) request.cache_scope = "apart";
    if (one_in(2)) group_ = next_id_;

    const RequestOutput& output = expected_[next_id_] = output_alone(request);
    prompt_lengths_[next_id_] = request.prompt.size();
    last_dialogue_ = request.prompt;
    last_dialogue_.insert(last_dialogue_.end(), output.tokens.begin(), output.tokens.end() - 1);
    scheduler_.add(next_id_++, request, group_);
  }

  // Right, wrong from some point on, too short, or running on past the request's end.
  Draft draft_for(const DraftRequest& asked) {
    Draft draft = right_draft(asked, prompt_lengths_.at(asked.request), expected_.at(asked.request).tokens);
    draft.resize(between(0, draft_tokens_ + 2));
    for (int32_t& token : draft) {
      if (one_in(5)) token = any_token();
    }
    return draft;
  }

  void cancel(RequestId id) {
    scheduler_.cancel(id);
    expected_.erase(id);
  }

  void step() {
    const bool launches = scheduler_.launch_forward(runner_);
    if (launches) {
      if (scheduler_.sampling_needs_draws() || one_in(8)) finish_steps(1);
      scheduler_.launch_sampling(runner_);
    }
    const bool leaves_one_open = launches && !scheduler_.is_drafting() && !one_in(8);
    if (scheduler_.is_drafting() && one_in(30)) cancel(between(0, next_id_));  // with its draft open
    EXPECT_LE(std::ssize(runner_.run_lengths), limits_.sequences);
    EXPECT_LE(std::reduce(runner_.run_lengths.begin(), runner_.run_lengths.end()), limits_.tokens);
    EXPECT_THAT(runner_.run_lengths, testing::Each(testing::Gt(0)));
    finish_steps(leaves_one_open ? 1 : 0);
    if (scheduler_.open_steps() == 0 && one_in(4)) scheduler_.make_room(between(0, 14 * kPageTokens));
  }

  void finish_steps(int64_t left_open) {
    while (scheduler_.open_steps() > left_open) {
      for (const RequestOutput& output : scheduler_.finish_step(runner_)) check(output);
    }
  }

  void check(const RequestOutput& output) {
    ASSERT_TRUE(expected_.contains(output.request));
    const auto [entry, is_new] = received_.try_emplace(output.request, output);
    if (!is_new) entry->second.append(output);
    if (output.finish_reason) expect_same_output(entry->second, expected_.extract(output.request).mapped());
  }

  std::mt19937_64 random_;
  int64_t draft_tokens_;
  StateLayout layout_;
  std::shared_ptr<ScriptedDrafter> drafter_ =
      std::make_shared<ScriptedDrafter>([this](const DraftRequest& asked) { return draft_for(asked); });
  int64_t sequences_ = between(1, 6);
  StepLimits limits_{.tokens = sequences_ + draft_tokens_ + between(0, 30),
                     .sequences = sequences_,
                     .draft_tokens = draft_tokens_,
                     .most_shared_tokens = sequences_ + draft_tokens_ + between(0, 60)};
  // Sized for fewer sequences than may run, so that any pool can be the one that runs out.
  StatePools pools_{layout_, layout_.least_capacity(layout_.pages_for(between(64, 224)),
                                                    {between(1, sequences_), limits_.tokens, between(0, 4)})};
  Scheduler scheduler_{{limits_, kFakeVocabulary, !one_in(4)}, pools_};
  FakeRunner runner_{true, layout_};
  RequestId next_id_ = 0;
  RequestId group_ = 0;
  std::vector<int32_t> last_dialogue_;
  std::map<RequestId, size_t> prompt_lengths_;
  std::map<RequestId, RequestOutput> expected_;
  std::map<RequestId, RequestOutput> received_;
};

class SchedulerProperty : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(SchedulerProperty, EveryRequestGetsWhatItWouldAloneAndEveryBlockComesBack) {
  const auto [drafter, state] = GetParam();
  int64_t accepted_tokens = 0;
  int64_t draft_tokens = 0;
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
  // The fake drafter reads all its rows back in each pass, which is slow.
  const int64_t seeds = drafter == "model" ? 120 : 400;
  for (int64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const EngineStatistics statistics = RandomWorkload(seed, drafter, state).run();
    preemptions += statistics.preemptions;
    cached_tokens += statistics.cached_prompt_tokens;
    accepted_tokens += std::reduce(statistics.accepted_tokens.begin(), statistics.accepted_tokens.end());
    draft_tokens += statistics.draft_tokens;
  }
  EXPECT_GT(preemptions, 5 * seeds / 2);
  EXPECT_GT(cached_tokens, 5 * seeds / 2 * kPageTokens);
  EXPECT_EQ(accepted_tokens > 25 * seeds && draft_tokens - accepted_tokens > 25 * seeds, drafter != "none");
}

INSTANTIATE_TEST_SUITE_P(, SchedulerProperty,
                         testing::Combine(testing::Values("none", "host", "model"),
                                          testing::Values("one_table", "pooled_tables", "every_kind")),
                         [](const auto& test) {
                           return concat("drafter_", std::get<0>(test.param), "_with_",
                                         std::get<1>(test.param));
                         });

}  // namespace
}  // namespace nybble::test
