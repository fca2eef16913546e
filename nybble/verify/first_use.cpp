#include "nybble/verify/first_use.h"

#include <algorithm>

#include "nybble/verify/selftest.h"
#include "nybble/verify/trial_arguments.h"

namespace nybble {

bool FirstUseCheck::passes(const OperationPlan& plan) {
  if (device_.run_on_hardware) return true;
  verify::SelftestOptions quick{.token_counts = {1, 37}};
  // Products work in tiles of up to 128 tokens, and their second tile takes a path of its own.
  if (plan.operation == MoeOp::kName || plan.operation == LinearOp::kName)
    quick.token_counts.push_back(verify::kCrowdedTokens);
  for (const TokenRangePlan& range : plan.ranges) {
    if (!checked_.contains(range.chosen().kernel)) quick.kernels.insert(range.chosen().kernel);
  }
  if (!quick.kernels.empty()) {
    for (const verify::KernelReport& report :
         verify::selftest(*open_device(name_of(device_.backend)), quick, *kernels_)) {
      checked_.insert(report.kernel);
      if (report.failure) device_.failed_kernels.emplace(report.kernel, *report.failure);
    }
  }
  return std::ranges::none_of(plan.ranges, [&](const TokenRangePlan& range) {
    return device_.failed_kernels.contains(range.chosen().kernel);
  });
}

}  // namespace nybble
