#pragma once

#include <memory>
#include <optional>
#include <string>

#include "nybble/models/model.h"
#include "nybble/program/executor.h"
#include "nybble/scheduling/drafter.h"
#include "nybble/scheduling/runner.h"

namespace nybble {

// Positions are int32.
constexpr int64_t kLongestRequest = 1 << 30;

// Speculative decoding, by prompt lookup or with a drafter of the model's own.
struct SpeculationOptions {
  int64_t num_speculative_tokens = 0;  // the longest draft
  // The lengths of match that are looked for. A default gives way to the other, if only that is given.
  std::optional<int64_t> prompt_lookup_min = {};
  std::optional<int64_t> prompt_lookup_max = {};
  // In place of prompt lookup. The model must have been opened with it, as ModelOptions::drafter.
  std::optional<DrafterOptions> drafter = {};
  bool adaptive = true;  // its drafts are only as long as pays at the load and the measured acceptance
};

// Where vLLM has an option for the same thing, the name is vLLM's.
struct EngineOptions {
  std::string device = "auto";
  std::string kv_cache_dtype = "auto";  // or the name of one of kKvFormats
  std::string activations = "auto";     // "bf16"; or "fp8", for the MoE layers
  bool fuse = true;                     // see ExecutorOptions
  // The most tokens of one request. By default the model's limit, or less if memory cannot hold that.
  std::optional<int64_t> max_model_len = {};
  std::optional<int64_t> max_num_batched_tokens = {};  // in one step; the default depends on the device
  int64_t max_num_seqs = 32;                           // requests in one step
  double gpu_memory_utilization = 0.9;                 // the share of free memory that the engine may take
  decltype(PlanOptions::kernels) kernels = {};
  bool enforce_eager = false;  // launch decode steps one kernel at a time, as a profiler may need
  // Reuse the keys and values of earlier requests. A repeated request may then differ by rounding.
  bool enable_prefix_caching = false;
  std::optional<int64_t> num_gpu_blocks_override = {};  // KV pages, in place of as many as fit
  std::optional<SpeculationOptions> speculative_config = {};
  bool offload_experts = false;                   // keep those that do not fit in host memory
  std::optional<int64_t> expert_cache_size = {};  // offload all, and cache this many
};

// Refuses any value that is out of range, naming the option.
void check_options(const EngineOptions& options, int64_t max_positions);

StepLimits step_limits(const EngineOptions& options, const DeviceDescription& device);
// Prompt lookup, or null without speculation.
std::shared_ptr<Drafter> make_drafter(const EngineOptions& options);
// Refuses activations that the device does not compute in.
ExecutorOptions executor_options(const EngineOptions& options, const DeviceDescription& device);
// The same, with the KV format for `model`. To offload, it takes one layer, until memory says how many.
ExecutorOptions executor_options(const EngineOptions& options, const DeviceDescription& device,
                                 const Model& model);
ProgramPlan plan_program(const Model& model, const EngineOptions& options, const DeviceDescription& device);

}  // namespace nybble
