// Chooses a kernel for every token count. The planner is a pure function: it calls no device and reads no
// environment variable, so every GPU decision can be tested without a GPU.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "nybble/plan/kernel.h"

namespace nybble {

struct PlanOptions {
  int64_t max_tokens = 8192;                                     // the most that one call will take
  std::map<std::string, std::string, std::less<>> kernels = {};  // operation name → the user's choice
};

struct Candidate {
  std::string_view kernel;
  size_t catalogue_index = 0;
  Assessment assessment;  // at the range's last token count
};

struct TokenRangePlan {
  int64_t first_tokens = 0;
  int64_t last_tokens = 0;
  std::vector<Candidate> candidates;  // every kernel of the device's back end: the chosen one first

  [[nodiscard]] const Candidate& chosen() const { return candidates.front(); }
};

struct OperationPlan {
  std::string_view operation;
  std::string problem;
  std::vector<TokenRangePlan> ranges;  // from 1 to max_tokens, without gaps

  [[nodiscard]] const TokenRangePlan& range_for(int64_t tokens) const;
  [[nodiscard]] int64_t workspace_bytes() const;  // enough for any planned token count
};

// Adds the reasons that apply to every kernel alike: missing features, too much shared memory, a failed
// check.
void apply_gates(std::string_view kernel, std::span<const Feature> features, const DeviceDescription& device,
                 Assessment& assessment);

template <class Op>
Assessment assess(const Kernel<Op>& kernel, const Op& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = kernel.assess(op, tokens, device);
  apply_gates(kernel.name, kernel.features, device, assessment);
  return assessment;
}

namespace detail {
OperationPlan plan_ranges(std::string_view operation, std::string problem, const DeviceDescription& device,
                          const PlanOptions& options,
                          const std::function<std::vector<Candidate>(int64_t tokens)>& candidates_at);
}

// Throws, with every kernel's reasons, if some token count has no kernel or the user's choice cannot run.
template <class Op>
OperationPlan plan_operation(std::span<const Kernel<Op>> kernels, const Op& op,
                             const DeviceDescription& device, const PlanOptions& options) {
  return detail::plan_ranges(Op::kName, op.describe(), device, options, [&](int64_t tokens) {
    std::vector<Candidate> candidates;
    for (size_t index = 0; index < kernels.size(); ++index) {
      if (kernels[index].backend != device.backend) continue;
      candidates.push_back({kernels[index].name, index, assess(kernels[index], op, tokens, device)});
    }
    return candidates;
  });
}

}  // namespace nybble
