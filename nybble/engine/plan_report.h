// What `nybble plan` shows: what an engine with the same options would hold and launch, and how fast.
#pragma once

#include <string>
#include <vector>

#include "nybble/engine/memory_budget.h"
#include "nybble/engine/options.h"
#include "nybble/models/outline/outline_plan.h"

namespace nybble {

// For a preset: the CUDA toolkit and the architectures, as CudaBuild::parse() takes them.
struct AssumedBuild {
  std::optional<std::string> cuda = {};
  std::optional<std::string> built_for = {};
};

struct PlanQuestion {
  AssumedBuild build = {};
  std::optional<int64_t> memory_bytes = {};  // in place of the device's own
  bool with_free_memory_only = false;        // on a local device: leave out what other programs hold now
  bool with_speed = false;
  std::optional<int64_t> context_tokens = {};  // by default a few usual lengths, and the longest
};

// For requests of one length, prompt and output together.
struct ContextEstimate {
  int64_t tokens = 0;
  int64_t requests = 0;  // that run at once, with none pre-empted
  // Of one stream at that length.
  std::optional<double> expected_tokens_per_second = {};
  double limit_tokens_per_second = 0;
};

struct PlanReport {
  std::string architecture;
  DeviceDescription device;
  std::optional<std::string> build = {};  // that was assumed, for a preset
  int64_t checkpoint_bytes = 0;
  ProgramPlan program = {};
  // If the engine lacks the architecture, `program` is the plan of its outline, whose bytes are lower bounds.
  bool runs = true;
  std::vector<UnplannedPart> unplanned = {};
  std::optional<int64_t> free_bytes = {};  // before the model loads; an engine does not keep it
  // An outline can show only that a model does not fit.
  std::optional<bool> fits = {};
  int64_t max_model_len = 0;                    // 0 unless it fits
  std::optional<std::string> memory_note = {};  // why it does not fit, or why the length is cut
  std::vector<std::string> warnings = {};       // that note, and all others that the user should see
  int64_t max_positions = 0;                    // the model's own limit
  StateCapacity capacity = {};
  int64_t sequences = 0;    // that may run at once
  int64_t step_tokens = 0;  // the most in a step
  // One stream's step, apart from reading the KV cache. Only a GPU's kernels have costs that predict it.
  std::optional<double> step_microseconds = {};
  std::optional<int64_t> context_tokens = {};  // the question's
  int64_t ranks = 1;                           // if there are several, all else is of one of them

  void set_budget(const MemoryBudget& budget);

  // One stream's, if nothing took time but reading the weights and `context` tokens of the KV cache, and
  // reading and writing its slot.
  [[nodiscard]] double limit_tokens_per_second(int64_t context = 0) const;
  [[nodiscard]] int64_t kv_cache_tokens() const;
  // From the shortest to the longest.
  [[nodiscard]] std::vector<ContextEstimate> contexts() const;
};

// Reads no weights. options.device may be a preset. A local device checks its kernels as an engine would.
PlanReport plan_model(const Model& model, const EngineOptions& options, const PlanQuestion& question = {});
// The same from the config files at `location`, whatever the architecture.
PlanReport plan_from_configs(const std::string& location, ModelOptions model_options,
                             const EngineOptions& options, const PlanQuestion& question = {});

// Why a candidate other than the chosen one lost. Never empty.
std::vector<std::string> reasons_against(const Candidate& candidate, const TokenRangePlan& range);

}  // namespace nybble
