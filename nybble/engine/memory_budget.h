#pragma once

#include <optional>
#include <string>

#include "nybble/engine/options.h"

namespace nybble {

struct MemoryBudget {
  int64_t max_model_len = 0;
  StateCapacity capacity = {};  // enough for at least one request of max_model_len
  int64_t sequences = 0;    // that may run at once: fewer than was asked for, if their slots would not fit
  int64_t step_tokens = 0;  // likewise fewer, if their windows would not
  std::vector<std::string> warnings = {};  // of what had to be cut

  // All the warnings as one, or nothing.
  [[nodiscard]] std::optional<std::string> note() const;
};

// Each GPU has its own memory, but the host's ranks share theirs.
inline int64_t free_for_each_rank(int64_t free_bytes, int64_t ranks, const DeviceDescription& device) {
  return device.backend == Backend::kCuda ? free_bytes : free_bytes / ranks;
}

// The share of `free_bytes` that the engine may take.
int64_t usable_bytes(const EngineOptions& options, int64_t free_bytes, const DeviceDescription& device = {});

// The tokens to which budget_memory() would cut a step.
int64_t step_that_fits(const ProgramPlan& plan, int64_t max_positions, const EngineOptions& options,
                       const DeviceDescription& device, int64_t free_bytes);

// How much of the weights must go to leave the state an eighth of the usable memory, or what an explicit
// max_model_len needs. It is not positive if they leave that, or enough for one whole request.
int64_t excess_weight_bytes(const ProgramPlan& plan, int64_t max_positions, const EngineOptions& options,
                            const DeviceDescription& device, int64_t free_bytes);

// Sizes the KV cache to what the weights and activations leave of `free_bytes`. Refuses, with the sizes, if
// that is too little. It is a pure function, so it runs before any weights are read.
MemoryBudget budget_memory(const ProgramPlan& plan, int64_t max_positions, const EngineOptions& options,
                           const DeviceDescription& device, int64_t free_bytes);

}  // namespace nybble
