#include "nybble/models/outline/outline_plan.h"

#include <algorithm>

namespace nybble {
namespace {

int64_t least_bytes(const OutlinePart& part, const WeightShape& shape) {
  return shape.bytes_per_expert() / (shape.gated && !part.surely_gated ? 2 : 1);
}

class OutlinePlanner {
 public:
  OutlinePlanner(const DeviceDescription& device, const DecoderOptions& options, OutlinePlan& plan)
      : device_(device), options_(options), plan_(plan) {}

  void add(const OutlinePart& part, const LinearOp& op) {
    const int64_t bytes = least_bytes(part, op.weight);
    plan_.planned.weight_bytes += bytes;
    plan_.planned.bytes_per_decoded_token += bytes;
    choose_kernels(part, op, false);
  }

  void add(const OutlinePart& part, MoeOp op) {
    const int64_t expert_bytes = least_bytes(part, op.gate_up) + least_bytes(part, op.down);
    plan_.planned.weight_bytes += op.experts() * expert_bytes;
    plan_.planned.bytes_per_decoded_token += op.top_k * expert_bytes;
    op.gate_up.activations = op.down.activations = options_.moe_activations;
    op.validate_settings();
    choose_kernels(part, op, op.allows_fp8());
  }

 private:
  template <class Op>
  void choose_kernels(const OutlinePart& part, const Op& op, bool has_option) {
    PlanOptions options = options_.plan;
    if (part.role == "head") options.max_tokens = options_.max_logit_rows;
    try {
      require(part.obstacle.empty(), part.obstacle);
      plan_.planned.add(part.role, Operation<Op>(op, device_, options).plan());
    } catch (const Error& error) {
      if (has_option || options.kernels.contains(Op::kName)) throw;
      UnplannedPart unplanned{part.role, Op::kName, op.describe(), error.what()};
      if (std::ranges::count(plan_.unplanned, unplanned) == 0)
        plan_.unplanned.push_back(std::move(unplanned));
    }
  }

  const DeviceDescription& device_;
  const DecoderOptions& options_;
  OutlinePlan& plan_;
};

bool is_moe(const OutlinePart& part) { return std::holds_alternative<MoeOp>(part.op); }

}  // namespace

OutlinePlan plan_outline(const Outline& outline, const DeviceDescription& device,
                         const DecoderOptions& options) {
  require(options.fuse, "only the engine runs operations unfused, and it cannot run ", outline.architecture);
  require(options.moe_activations == Activations::kAsGiven || std::ranges::any_of(outline.parts, is_moe),
          kFp8NeedsExperts);
  OutlinePlan plan{.planned = {.weight_bytes = outline.embedding_bytes}};
  OutlinePlanner planner(device, options, plan);
  for (const OutlinePart& part : outline.parts) {
    std::visit([&](const auto& op) { planner.add(part, op); }, part.op);
  }
  plan.planned.require_choices_used(options.plan);
  return plan;
}

}  // namespace nybble
