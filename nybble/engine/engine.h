#pragma once

#include <sys/types.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "nybble/engine/plan_report.h"
#include "nybble/engine/rank.h"
#include "nybble/scheduling/engine_loop.h"

namespace nybble {

struct Prompt {
  std::vector<int64_t> token_ids;
  SamplingParameters parameters = {};
};

// A loaded model with a thread that turns token ids into token ids, for many requests at once. Any thread may
// call it, and it stays usable after a call throws. It does not survive a fork.
class Engine {
 public:
  // Checks the options and the memory, and only then reads weights. `progress` counts their bytes.
  // The first rank's share of a model needs the `group` that it leads. Without one, that share runs alone,
  // which serves only to time it.
  Engine(Model model, const EngineOptions& options, const Progress& progress = {},
         std::shared_ptr<Group> group = {});
  // On `device`, whatever the options name.
  Engine(std::unique_ptr<Device> device, Model&& model, const EngineOptions& options,
         const Progress& progress = {}, std::shared_ptr<Group> group = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Queues all the prompts, or throws and queues none. It never waits for a step.
  std::vector<RequestId> add_requests(std::span<const Prompt> prompts);
  [[nodiscard]] const RequestRules& rules() const { return rules_; }
  // Outputs and statistics are the loop's.
  [[nodiscard]] EngineLoop& loop() const;
  // The loop's too, but for use in clean-up: in a forked child they do nothing.
  void cancel(RequestId request);
  void stop();

  // These wait for the open steps, and hold up the requests while they run.
  // Row-major [tokens, vocabulary], computed max_num_batched_tokens at a time. `progress` counts tokens, and
  // must not call the engine.
  std::vector<float> logits(std::span<const int64_t> token_ids, const Progress& progress = {});
  // Does now what the first steps of each size would otherwise do.
  void warm_up();
  void reset_prefix_cache();
  // Of the first rank's cache of experts, since the model was loaded.
  ExpertTraffic expert_traffic();
  void observe(StepObservers observers);
  // Replaces the drafter of an engine with a speculative_config. Null turns drafting off. The drafter is
  // called on the engine's thread.
  void use_drafter(std::shared_ptr<Drafter> drafter);
  // Goes back to the model's own, which starts to measure its acceptance afresh. It drafts poorly for a
  // request that it has missed a part of.
  void use_model_drafter(bool adaptive);
  // Keeps each token that the model's drafter makes from now on, with its logits, until they are taken.
  void record_drafts(bool is_on);
  std::vector<DraftRecord> take_drafts();

  // Only for use while no request is open.
  [[nodiscard]] Device& device() const { return rank_->device(); }
  [[nodiscard]] const Executor& executor() const { return rank_->executor(); }
  [[nodiscard]] int64_t max_model_len() const { return rank_->budget().max_model_len; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  [[nodiscard]] PlanReport plan() const;

 private:
  [[nodiscard]] bool is_forked() const;
  [[nodiscard]] DraftPolicy draft_policy(bool adaptive) const;

  std::shared_ptr<Group> group_;
  PlanReport model_report_;  // what only the model knows
  RequestRules rules_;
  std::unique_ptr<Rank> rank_;
  StatePools pools_;
  Scheduler scheduler_;
  std::vector<std::string> warnings_;
  pid_t process_;
  std::unique_ptr<EngineLoop> loop_;  // it must stop before the rest goes
  std::optional<std::stop_callback<std::function<void()>>> on_group_end_;
};

}  // namespace nybble
