#pragma once

#include <algorithm>

#include "nybble/backends/device.h"
#include "nybble/plan/planner.h"

namespace nybble::bench {

// The scratch memory that one plan asks for.
class Workspace {
 public:
  Workspace(Device& device, const OperationPlan& plan)
      : buffer_(device.allocate(std::max<int64_t>(plan.workspace_bytes(), 1), "the benchmark's workspace")),
        context_{&device.description(), device.stream(), buffer_.get(), plan.workspace_bytes()} {}

  [[nodiscard]] const LaunchContext& context() const { return context_; }

 private:
  Buffer buffer_;
  LaunchContext context_;
};

}  // namespace nybble::bench
