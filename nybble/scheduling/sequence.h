#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "nybble/scheduling/drafter.h"
#include "nybble/scheduling/mask_writer.h"
#include "nybble/scheduling/request.h"
#include "nybble/scheduling/request_output.h"
#include "nybble/scheduling/runner.h"

namespace nybble {

struct SchedulerOptions {
  StepLimits limits;
  int64_t vocabulary = 0;
  bool caches_prefixes = false;
  std::vector<int32_t> end_tokens = {};  // the model's, which also end a chat's messages
  int64_t max_model_len = std::numeric_limits<int32_t>::max();
};

// A request's progress. It advances twice for each step: when its run is scheduled, and when the result
// comes. In between, a placeholder stands for the token being drawn, so the next step can be scheduled
// already.
class Sequence {
 public:
  // `options` must outlive it.
  Sequence(RequestId id, RequestId group, Request request, const SchedulerOptions& options);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  [[nodiscard]] RequestId id() const { return id_; }
  [[nodiscard]] RequestId group() const { return group_; }
  [[nodiscard]] int64_t prompt_length() const { return prompt_length_; }
  // Empty until it first starts.
  [[nodiscard]] std::optional<int64_t> cached_prompt_tokens() const { return cached_prompt_tokens_; }
  // Whether the draw of its last token has been scheduled.
  [[nodiscard]] bool is_full() const { return std::ssize(tokens_) == request_.final_length; }
  [[nodiscard]] bool awaits_draw() const { return known_ < std::ssize(tokens_); }

  // What the cache has of the tokens whose logits it does not need, if there is room to start from that.
  [[nodiscard]] std::optional<CachedPrefix> find_start(const StatePools& pools, int64_t spare_pages) const;
  void start(CachedPrefix prefix, StatePools& pools);
  // If it starts again, it computes what the prefix cache no longer has.
  void stop();

  // These three make ready for the next run, in this order.
  void slide_windows() { state_->slide_to(scheduled_); }
  [[nodiscard]] int64_t missing_pages(size_t table) const {
    return state_->missing_pages(table, reach(scheduled_));
  }
  void take_missing_pages() { state_->grow(reach(scheduled_)); }

  // The run is valid until the sequence next changes.
  SequenceRun schedule(int64_t most_tokens);
  // These two may follow a run of one token that draws, and need that no draw is awaited. A draft is apart
  // from the tokens until it is accepted, so the prefix cache is never offered any of it.
  [[nodiscard]] DraftRequest draft_request(int64_t most_tokens) const;
  // Extends that run by as much of `draft` as there are free pages for.
  void add_draft(const Draft& draft, SequenceRun& run);
  // Puts the tokens in place of that draft's negative ids. `drafts` is Runner::drafts().
  void learn_draft(std::span<const int32_t> drafts);
  // Has the model's drafter take the run in, and draft `tokens` if they could be of use and there are pages.
  void order_draft(int64_t tokens, SequenceRun& run);
  // These two come before and after the run's step is launched. `first_draw` is its place among the draws.
  void seal(SequenceRun& run, int64_t most_cuts);
  void note_launch(const SequenceRun& run, int64_t first_draw);

  [[nodiscard]] bool adjusts_logits() const;
  // If so, every earlier draw must have been received before append_adjustments().
  [[nodiscard]] bool reads_own_tokens() const { return bans_read_tokens_ || mask_writer_; }
  // Null without a grammar.
  [[nodiscard]] MaskCost* mask_cost() { return mask_writer_ ? &mask_writer_->cost() : nullptr; }
  // For the draws of the run that was launched last. They are valid until the sequence next changes.
  void append_adjustments(std::vector<DrawAdjustment>& adjustments);

  // These take results in the order that they were scheduled. A report may be null if none was asked for.
  void receive_score(const LogprobReport& report);
  RequestOutput receive_draw(int32_t token, const LogprobReport* report);

  [[nodiscard]] std::span<const int32_t> draft() const {
    return std::span(drafted_run_).subspan(drafted_run_.empty() ? 0 : 1);
  }
  // The token last received is the one drafted. So it has been run, and the draw after it can be received.
  void accept_drafted_token();
  // Also gives back the pages that were taken for the drafter's passes.
  void drop_draft();

 private:
  [[nodiscard]] Reach reach(int64_t position) const;
  [[nodiscard]] Resumptions resumptions(int64_t shared_tokens) const;
  void publish_pages(int64_t length);
  // A draw depends on the request's seed and the position alone, never on the batch or on a draft.
  void add_draw(int64_t position);
  // After its first `length` tokens and then `drafted`.
  [[nodiscard]] std::vector<int32_t> banned_after(int64_t length, std::span<const int32_t> drafted) const;
  [[nodiscard]] int64_t unscored_tokens() const;
  AdjustedToken& adjustment_of(int32_t token);

  RequestId id_;
  RequestId group_;
  const SchedulerOptions* options_;
  Request request_;  // its prompt and biases are moved to the members below
  bool bans_read_tokens_;
  int64_t prompt_length_;
  std::vector<int32_t> tokens_;       // the prompt, the output, and up to two placeholders
  int64_t known_;                     // of tokens_, before the placeholders
  std::vector<int32_t> drafted_run_;  // the latest token and the draft, while a step verifies them
  std::vector<SamplingRow> draws_;    // of the latest run

  std::unique_ptr<SequenceState> state_;  // while it runs
  int64_t scheduled_ = 0;                 // tokens that are in state_, or are on their way
  std::optional<int64_t> cached_prompt_tokens_;
  std::chrono::steady_clock::time_point started_at_;  // the first time

  std::vector<AdjustedToken> adjusted_tokens_;
  std::unordered_map<int32_t, size_t> adjustment_index_;  // by token
  std::vector<std::vector<int32_t>> banned_;              // for each of draws_
  std::optional<MaskWriter> mask_writer_;                 // with a grammar; it outlives a pre-emption

  int64_t scored_ = 0;  // rows of the prompt whose scoring has been scheduled
  std::vector<TokenLogprobs> prompt_logprobs_;
};

}  // namespace nybble
