#include "nybble/verify/generated_stack.h"

#include <cmath>

namespace nybble {

WeightStack generated_stack(const WeightShape& shape, bool bias, uint64_t seed) {
  WeightStack stack{.format = shape.format, .experts = shape.experts, .gated = shape.gated};
  const float deviation = 1 / std::sqrt(static_cast<float>(shape.columns));
  const int64_t matrices = shape.experts * (shape.gated ? 2 : 1);
  for (int64_t index = 0; index < matrices; ++index) {
    stack.matrices.push_back(WeightMatrix::generated("a generated weight", shape.format, shape.outputs(),
                                                     shape.columns, {random_bits(seed, index), deviation}));
  }
  if (bias) stack.bias.resize(shape.experts * shape.rows);
  for (size_t index = 0; index < stack.bias.size(); ++index) {
    stack.bias[index] = (random_unit(~seed, index) - 0.5F) / 2;
  }
  return stack;
}

}  // namespace nybble
