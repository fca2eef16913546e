#include "nybble/ops/moe.h"

#include <cmath>

namespace nybble {

double MoeOp::flops(int64_t tokens) const {
  return 6.0 * static_cast<double>(tokens * top_k) * static_cast<double>(hidden() * width());
}

double MoeOp::expected_experts(int64_t tokens) const {
  const auto count = static_cast<double>(experts());
  return count * (1 - std::pow(1 - top_k / count, static_cast<double>(tokens)));
}

}  // namespace nybble
