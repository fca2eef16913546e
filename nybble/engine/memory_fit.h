// What the free memory decides before a program is planned for good.
#pragma once

#include "nybble/engine/options.h"

namespace nybble {

struct FreeMemory {
  int64_t device_bytes = 0;
  int64_t host_bytes = std::numeric_limits<int64_t>::max();

  // Of this machine, for one of its `ranks`.
  static FreeMemory here(int64_t device_bytes, int64_t ranks);
};

struct MemoryFit {
  int64_t step_tokens = 0;  // the longest that budget_memory() would not cut
  ExpertOffload offload = {};
  // For the offloaded experts.
  int64_t needed_host_bytes = 0;
  int64_t usable_host_bytes = 0;
};

// A shorter step needs less for activations, which may be most of what the weights leave. If the model cannot
// fit, this gives its best try, which require_host_memory() or budget_memory() then refuses.
MemoryFit fit_to_memory(const Model& model, const EngineOptions& options, const DeviceDescription& device,
                        FreeMemory free);

void require_host_memory(const MemoryFit& fit, const EngineOptions& options);

// Which experts to offload so that `excess_bytes` of them leave the device. A cache serves more than its
// share of real routing, but each offloaded layer needs a whole copy on the host. So it takes enough layers
// for the cache to hold half of them, as far as there are layers and `host_bytes`. If those are too few, it
// gives the fewest layers that would do.
ExpertOffload place_experts(const OffloadPlan& experts, int64_t excess_bytes, int64_t host_bytes);

ExecutorOptions executor_options(EngineOptions options, const DeviceDescription& device, const Model& model,
                                 const MemoryFit& fit);

}  // namespace nybble
