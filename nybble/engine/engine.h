#pragma once

#include <sys/types.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "nybble/engine/memory_budget.h"
#include "nybble/engine/plan_report.h"
#include "nybble/engine/step_runner.h"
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
  Engine(Model model, const EngineOptions& options, const Progress& progress = {});
  // On `device`, whatever the options name.
  Engine(std::unique_ptr<Device> device, Model&& model, const EngineOptions& options,
         const Progress& progress = {});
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
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Executor& executor() const { return executor_; }
  [[nodiscard]] int64_t max_model_len() const { return budget_.max_model_len; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  [[nodiscard]] PlanReport plan() const;

 private:
  [[nodiscard]] bool is_forked() const;
  [[nodiscard]] DraftPolicy draft_policy(bool adaptive) const;

  std::unique_ptr<Device> device_;  // first, because its memory must be freed before it is
  DeviceDescription description_;   // with any kernels that failed their check
  PlanReport model_report_;         // what only the model knows
  RequestRules rules_;
  Executor executor_;
  MemoryBudget budget_;
  StepLimits limits_;
  StatePools pools_;
  Scheduler scheduler_;
  StepRunner runner_;
  std::vector<std::string> warnings_;
  pid_t process_;
  std::unique_ptr<EngineLoop> loop_;  // last, because it must stop before the rest goes
};

}  // namespace nybble
