#include "nybble/program/program_plan.h"

#include <algorithm>

namespace nybble {

void ProgramPlan::add(std::string_view role, const OperationPlan& plan, std::string_view why_unquantized,
                      int64_t decoded_bytes) {
  bytes_per_decoded_token += decoded_bytes;
  for (RolePlan& known : operations) {
    const bool has_same_tokens = known.plan.ranges.front().first_tokens == plan.ranges.front().first_tokens &&
                                 known.plan.ranges.back().last_tokens == plan.ranges.back().last_tokens;
    if (known.role == role && known.plan.problem == plan.problem && has_same_tokens) {
      ++known.calls;
      known.bytes_per_decoded_token += decoded_bytes;
      return;
    }
  }
  operations.push_back({std::string(role), 1, plan, decoded_bytes});
  for (TokenRangePlan& range : operations.back().plan.ranges) {
    for (Candidate& candidate : range.candidates) {
      Assessment& assessment = candidate.assessment;
      if (!assessment.quantizes_activations || assessment.refused_by_device || assessment.reasons.size() != 1)
        continue;
      assessment.reject_unless(why_unquantized.empty(), why_unquantized);
    }
  }
}

int64_t ProgramPlan::workspace_bytes() const {
  int64_t bytes = 0;
  for (const RolePlan& operation : operations) bytes = std::max(bytes, operation.plan.workspace_bytes());
  return bytes;
}

void ProgramPlan::require_choices_used(const PlanOptions& options) const {
  for (const auto& choice : options.kernels) {
    const auto is_chosen_for = [&](const RolePlan& known) { return known.plan.operation == choice.first; };
    require(std::ranges::any_of(operations, is_chosen_for), "a kernel was chosen for ", choice.first,
            ", but this model's plan has no such operation");
  }
}

}  // namespace nybble
