#include "nybble/models/blocks/scope.h"

#include <algorithm>

namespace nybble {

Scope Scope::operator/(std::string_view name) const {
  Scope inner = *this;
  inner.name_ = concat(name_, name_.empty() ? "" : ".", name);
  return inner;
}

Scope Scope::with_norm_offset(float offset) const {
  Scope changed = *this;
  changed.norm_offset_ = offset;
  return changed;
}

// The sum is float32: bf16 would lose the low bits of w. Generated weights are the factors themselves.
std::vector<float> Scope::norm_factors(int64_t size, VectorRole role) const {
  std::vector<float> factors = source().vector(name_ + ".weight", {size}, role);
  if (source().stores(name_)) {
    for (float& factor : factors) factor += norm_offset_;
  }
  return factors;
}

VectorId Scope::shared_vector(const std::vector<float>& values) const {
  const std::vector<std::vector<float>>& vectors = program().vectors;
  const auto found = std::ranges::find(vectors, values);
  if (found == vectors.end()) return program().add_vector(values);
  return VectorId{static_cast<size_t>(found - vectors.begin())};
}

std::vector<float> Scope::bias_if(bool present, const TensorShape& shape) const {
  return present ? source().vector(name_, shape, VectorRole::kBias) : std::vector<float>();
}

WeightId Scope::projections(WeightKind kind, std::initializer_list<std::string_view> names, int64_t rows,
                            int64_t columns, MatrixRole role, bool biased) const {
  Weight weight{.kind = kind};
  for (const std::string_view name : names) {
    const Scope module = *this / name;
    weight.modules.push_back(module.name_);
    weight.stack.matrices.push_back(source().matrix(module.name_, rows, columns, role));
    const std::vector<float> bias = (module / "bias").bias_if(biased, {rows});
    weight.stack.bias.insert(weight.stack.bias.end(), bias.begin(), bias.end());
  }
  return add(std::move(weight));
}

// Weights that are quantised as they load are never calibrated.
WeightId Scope::add(Weight weight) const {
  WeightStack& stack = weight.stack;
  const auto first_expert = std::span(stack.matrices).first(stack.matrices.size() / stack.experts);
  stack.format = resident_format(first_expert.front().format);
  stack.calibrated = weight.kind != WeightKind::kRouter &&
                     std::ranges::all_of(first_expert, [&](const WeightMatrix& matrix) {
                       return is_quantized(matrix.format) &&
                              source().quantizes_input_of(matrix.name.substr(0, matrix.name.rfind('.')));
                     });
  return program().add_weight(std::move(weight));
}

}  // namespace nybble
