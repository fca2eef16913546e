#pragma once

#include <algorithm>

#include "nybble/layers/operation.h"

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

// An operation with a workspace of its own.
template <class Op>
class ReadyOperation {
 public:
  ReadyOperation(Device& device, const Op& op, const PlanOptions& options)
      : operation_(op, device.description(), options), workspace_(device, operation_.plan()) {}

  void run(const typename Op::Arguments& arguments) const { operation_.run(arguments, workspace_.context()); }

  [[nodiscard]] const Op& op() const { return operation_.op(); }
  // For the most tokens that it was planned for.
  [[nodiscard]] std::string_view kernel() const { return operation_.plan().ranges.back().chosen().kernel; }

 private:
  Operation<Op> operation_;
  Workspace workspace_;
};

}  // namespace nybble::bench
