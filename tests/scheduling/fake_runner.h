#pragma once

#include <gmock/gmock.h>

#include <atomic>
#include <deque>
#include <map>

#include "nybble/scheduling/request.h"
#include "nybble/scheduling/request_output.h"
#include "nybble/scheduling/scheduler.h"

namespace nybble::test {

constexpr int32_t kFakeVocabulary = 50;

// The state of a plain transformer, in `pages` pages.
StatePools pools_of(int64_t pages);

// Keeps token ids where a real runner keeps rows, and a hash of them in each slot. It answers with a hash of
// all that it reads back. So a page that is wrongly shared, a lost chunk, a wrong position or a miscounted
// penalty changes the output; and every other kind of state must agree with the first table.
//
// Its drafter keeps each position's next token, and guesses what the model would draw with no adjustments.
class FakeRunner : public Runner {
 public:
  explicit FakeRunner(bool overlaps = true, StateLayout layout = StateLayout())
      : overlaps_(overlaps), layout_(std::move(layout)) {}

  [[nodiscard]] bool overlaps() const override { return overlaps_; }
  void forward(std::span<const SequenceRun> runs) override;
  std::span<const int32_t> drafts() override { return drafts_; }
  void sample(std::span<const DrawAdjustment> adjustments) override;
  StepResult wait() override;

  std::vector<int64_t> run_lengths;  // of the last step
  StepLimits limits;                 // for the drafter
  uint64_t wrong_draft_period = 5;   // one drafted token in so many is spoilt
  std::optional<int32_t> forced_token;
  std::optional<int64_t> first_bad_draw;  // of each step: from it on, logits are not finite
  std::atomic<bool> fails = false;

 private:
  struct Sampled {
    std::vector<int32_t> tokens;
    std::vector<LogprobReport> reports;
  };
  struct Step {
    Sampled draws;
    Sampled scored;
  };

  struct PendingDraw {
    std::vector<int32_t> history;
    uint64_t seed;
  };
  struct FakeSlot {
    uint64_t hash = 0;
    std::vector<int32_t> saved = {};  // the inputs of a run with a draft
  };
  // A run that the drafter takes in, with what it points to.
  struct OrderedRun {
    SequenceRun run;
    std::vector<PageTable> tables;
    std::vector<int32_t> history;
    size_t first_draw;
  };
  using Page = std::pair<size_t, int32_t>;  // its pool and its number

  [[nodiscard]] Page page_at(const SequenceRun& run, size_t table, int64_t position) const;
  int32_t& row(const SequenceRun& run, size_t table, int64_t position);
  int32_t& drafter_row(const SequenceRun& run, size_t table, int64_t position);
  void expect_no_shared_write(std::span<const SequenceRun> runs) const;
  std::vector<int32_t> read_history(const SequenceRun& run);
  [[nodiscard]] int32_t resolve(int32_t token) const;
  void run_drafter();
  // `tokens` go one past the last position that stands.
  void draft(const SequenceRun& run, std::vector<int32_t> tokens, int64_t row);
  void advance_slot(const SequenceRun& run, std::span<const int32_t> history);

  bool overlaps_;
  StateLayout layout_;
  std::map<std::pair<Page, int64_t>, int32_t> rows_;
  std::map<std::pair<Page, int64_t>, int32_t> drafter_rows_;
  std::vector<OrderedRun> ordered_;
  std::vector<int32_t> drafts_;
  std::map<int32_t, FakeSlot> slots_;
  std::vector<PendingDraw> pending_;
  StepMasks masks_;
  std::vector<int32_t> latest_draws_;
  std::deque<Step> open_;
  Step finished_;
};

// Both halves, with no wait between.
bool launch_step(Scheduler& scheduler, Runner& runner);

// Prompts with the same seed start alike.
Request request_of(int64_t prompt_length, int64_t max_tokens, uint64_t seed = 0);

// What the fake model gives for a request, with no scheduler at all.
RequestOutput output_alone(const Request& request);
void expect_same_output(const RequestOutput& actual, const RequestOutput& expected);

}  // namespace nybble::test
