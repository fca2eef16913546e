#pragma once

#include <memory>

#include "nybble/engine/memory_budget.h"
#include "nybble/engine/step_runner.h"
#include "nybble/parallel/communicator.h"

namespace nybble {

// One process's share of a model, loaded and ready for steps. An Engine is the first rank and a scheduler.
// Each of the others only runs its runner's follow().
class Rank {
 public:
  // Every rank of `group` makes one at the same time, and they agree on the leader's budget. It checks the
  // memory, and only then reads weights. `progress` counts their bytes. `group` must outlive the rank.
  Rank(std::unique_ptr<Device> device, Model&& model, const EngineOptions& options, Group& group,
       const Progress& progress = {});

  [[nodiscard]] Device& device() const { return *device_; }
  // With any kernels that failed their check.
  [[nodiscard]] const DeviceDescription& description() const { return description_; }
  [[nodiscard]] const Executor& executor() const { return executor_; }
  [[nodiscard]] const MemoryBudget& budget() const { return budget_; }
  [[nodiscard]] StepLimits limits() const { return limits_; }
  [[nodiscard]] StepRunner& runner() { return runner_; }

 private:
  std::unique_ptr<Device> device_;  // first, because its memory must be freed before it is
  DeviceDescription description_;
  Executor executor_;
  std::unique_ptr<Communicator> communicator_;  // before the runner, whose graphs must go first
  MemoryBudget budget_;
  StepLimits limits_;
  StepRunner runner_;
};

}  // namespace nybble
