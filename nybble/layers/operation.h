#pragma once

#include "nybble/backends/backends.h"
#include "nybble/plan/planner.h"

namespace nybble {

// An operation with its plan for one device. It launches what the plan says: there is no second dispatch.
template <class Op>
class Operation {
 public:
  Operation(const Op& op, const DeviceDescription& device, const PlanOptions& options)
      : op_(op), plan_(plan_operation(catalogue().kernels<Op>(), op, device, options)) {}

  void run(const typename Op::Arguments& arguments, const LaunchContext& context) const {
    op_.validate(arguments, *context.device);
    if (arguments.tokens() == 0) return;
    const Candidate& chosen = plan_.range_for(arguments.tokens()).chosen();
    const Kernel<Op>& kernel = catalogue().kernels<Op>()[chosen.catalogue_index];
    require(kernel.backend == context.device->backend, Op::kName, " was planned for another device");
    require(context.workspace_bytes >= chosen.assessment.workspace_bytes, Op::kName, ": the workspace needs ",
            chosen.assessment.workspace_bytes, " bytes, not ", context.workspace_bytes);
    kernel.launch(op_, arguments, context);
  }

  [[nodiscard]] const Op& op() const { return op_; }
  [[nodiscard]] const OperationPlan& plan() const { return plan_; }

 private:
  Op op_;
  OperationPlan plan_;
};

}  // namespace nybble
