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

  // On the kernels of `twin`, whose sums then come in the same order. Its plan says how it is `different`.
  Operation(const Op& op, const Operation& twin, const DeviceDescription& device, std::string_view different)
      : op_(op), plan_(twin.plan_) {
    plan_.problem += concat(", ", different);
    for (TokenRangePlan& range : plan_.ranges) {
      Candidate& chosen = range.candidates.front();
      const Assessment own =
          assess(catalogue().kernels<Op>()[chosen.catalogue_index], op, range.last_tokens, device);
      if (!own.reasons.empty())
        fail(chosen.kernel, " cannot run ", plan_.problem, ": it ", own.reasons.front());
      chosen.assessment.workspace_bytes = own.workspace_bytes;
    }
  }

  void run(const typename Op::Arguments& arguments, const LaunchContext& context) const {
    op_.validate(arguments, *context.device);
    if (arguments.tokens() == 0) return;
    const Candidate& chosen = plan_.range_for(arguments.tokens()).chosen();
    const Kernel<Op>& kernel = catalogue().kernels<Op>()[chosen.catalogue_index];
    require(kernel.backend == context.device->backend, Op::kName, " was planned for another device");
    // Enough for the whole range of token counts needs no closer look.
    if (context.workspace_bytes < chosen.assessment.workspace_bytes) {
      const int64_t needed = workspace_bytes(arguments.tokens(), *context.device);
      require(context.workspace_bytes >= needed, Op::kName, ": the workspace needs ", needed, " bytes, not ",
              context.workspace_bytes);
    }
    kernel.launch(op_, arguments, context);
  }

  // For exactly this many tokens. Fewer may take another kernel that needs more.
  [[nodiscard]] int64_t workspace_bytes(int64_t tokens, const DeviceDescription& device) const {
    if (tokens == 0) return 0;
    const size_t index = plan_.range_for(tokens).chosen().catalogue_index;
    return catalogue().kernels<Op>()[index].assess(op_, tokens, device).workspace_bytes;
  }

  [[nodiscard]] const Op& op() const { return op_; }
  [[nodiscard]] const OperationPlan& plan() const { return plan_; }

 private:
  Op op_;
  OperationPlan plan_;
};

}  // namespace nybble
