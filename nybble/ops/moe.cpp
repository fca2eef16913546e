#include "nybble/ops/moe.h"

#include <cmath>

namespace nybble {

double MoeOp::flops(int64_t tokens) const {
  return 6.0 * static_cast<double>(tokens) * expected_slots() * static_cast<double>(hidden() * width());
}

double MoeOp::expected_slots() const {
  const double held = static_cast<double>(routed_experts()) / static_cast<double>(router_experts());
  return top_k * held + (shared_expert ? 1 : 0);
}

double MoeOp::expected_experts(int64_t tokens) const {
  const double missed =
      std::pow(1 - top_k / static_cast<double>(router_experts()), static_cast<double>(tokens));
  return static_cast<double>(routed_experts()) * (1 - missed) + (shared_expert && tokens > 0 ? 1 : 0);
}

}  // namespace nybble
