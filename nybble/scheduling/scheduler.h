#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "nybble/scheduling/draft_policy.h"
#include "nybble/scheduling/fair_queue.h"

namespace nybble {

struct EngineStatistics {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t kv_pages = 0;
  int64_t kv_pages_in_use = 0;  // those that only the prefix cache holds count as free
  double state_usage = 0;       // the same as a share, of whichever pool of pages or slots is fullest
  // Totals since the start.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_prompt_tokens = 0;
  int64_t output_tokens = 0;
  int64_t preemptions = 0;
  int64_t drafts = 0;
  int64_t draft_tokens = 0;
  std::vector<int64_t> accepted_tokens = {};  // by their place in a draft; empty without speculation
};

// Decides what each step holds. Requests start in the order that a FairQueue gives, and take pages as they
// grow. When pages run out, or another group is owed a place, one gives its own back and waits.
//
// With a drafter, a step also runs drafted tokens, and draws after each as plain decoding would. A draw
// counts only if those before it equal the draft, so the output is that of plain decoding. Drafts come
// from a Drafter on the host, or from the model's own, which each step has draft for the next one.
class Scheduler {
 public:
  // `pools` must outlive the scheduler.
  Scheduler(const SchedulerOptions& options, StatePools& pools);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // Each of these replaces any other drafter, and needs that no step is open. Null turns drafting off.
  void use_drafter(std::shared_ptr<Drafter> drafter);
  void use_model_drafter(DraftPolicy policy);

  // Ids must ascend, and all but the last of the request's tokens must fit the pool. A group is the
  // requests of one client's call, and is named by the first of them.
  void add(RequestId id, Request request, std::optional<RequestId> group = std::nullopt);
  // An unknown or finished request is ignored.
  void cancel(RequestId id);
  // Cancels everything and forgets the open steps, as is due once the runner has thrown.
  void clear();

  // Opens a step, or returns false if there is nothing to run. At most one may be open before the call.
  bool launch_forward(Runner& runner);
  // If so, the step before must be finished between these two, because some logits depend on its tokens.
  [[nodiscard]] bool sampling_needs_draws() const { return sampling_needs_draws_; }
  void launch_sampling(Runner& runner);
  // If so, every open step must be finished before the next launch: a draft follows the latest token, and
  // how much of it is accepted decides where the next run starts.
  [[nodiscard]] bool is_drafting() const;
  // Waits for the oldest open step. A request has at most one output, and none while its prompt is being
  // read.
  std::vector<RequestOutput> finish_step(Runner& runner);

  // Pre-empts requests until the pools have room for a sequence of `tokens`. No step may be open.
  void make_room(int64_t tokens);

  [[nodiscard]] int64_t open_steps() const { return std::ssize(open_steps_); }
  [[nodiscard]] bool is_idle() const { return sequences_.empty() && open_steps_.empty(); }
  [[nodiscard]] EngineStatistics statistics() const;

 private:
  struct ScheduledRun {
    Sequence* sequence;
    SequenceRun run;

    [[nodiscard]] bool decodes() const { return run.tokens.size() == 1 && !run.draws.empty(); }
  };

  // What an open step owes one request.
  struct Claim {
    RequestId request;
    int64_t scored_tokens;
    int64_t draws;
    bool drafts;  // for the next step
  };

  // Returns whether it had to pre-empt.
  bool grow_running();
  [[nodiscard]] bool running_can_grow() const;
  void make_way();
  void preempt();
  // Its cached prefix, if there are a place and enough pages for it to start.
  [[nodiscard]] std::optional<CachedPrefix> admit(const Sequence& sequence) const;
  [[nodiscard]] bool should_await_snapshot(const CachedPrefix& prefix) const;
  void pace_masks();
  bool start_next();
  void schedule(Sequence& sequence, int64_t most_tokens);
  void add_drafts();
  void add_model_drafts();
  void order_drafts();
  [[nodiscard]] bool is_busy_with_prompts() const;
  void add_draft(ScheduledRun& entry, const Draft& draft);
  void learn_drafts(Runner& runner);
  void launch_scheduled(Runner& runner);
  void stop_running(Sequence& sequence);  // does nothing to one that is not running
  std::optional<RequestOutput> receive(Sequence& sequence, const SampledTokens& scored, SampledTokens draws);
  RequestOutput receive_draw(Sequence& sequence, const SampledTokens& draw);
  // Extends `output`, which holds the draw before the draft, with the draws after its accepted tokens.
  void verify_draft(Sequence& sequence, SampledTokens draws, RequestOutput& output);

  SchedulerOptions options_;
  StatePools* pools_;
  std::shared_ptr<Drafter> drafter_;
  std::optional<DraftPolicy> policy_;  // with the model's drafter
  // The drafter's row for each request that the last step drafted for, and the length of those drafts.
  std::map<RequestId, int64_t> drafter_rows_;
  int64_t drafted_tokens_ = 0;
  std::map<RequestId, Sequence> sequences_;
  FairQueue queue_;  // it lacks a sequence that only awaits its last token
  std::deque<std::vector<Claim>> open_steps_;
  EngineStatistics totals_;
  MaskPacer mask_pacer_;
  std::optional<std::chrono::steady_clock::time_point> paced_at_;  // empty after a step without grammars

  // The step being built.
  int64_t spare_tokens_ = 0;
  std::vector<ScheduledRun> scheduled_;
  std::vector<SequenceRun> runs_;
  bool adjusts_logits_ = false;
  bool sampling_needs_draws_ = false;
  std::vector<DrawAdjustment> adjustments_;
};

}  // namespace nybble
