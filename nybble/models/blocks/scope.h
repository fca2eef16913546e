#pragma once

#include <functional>

#include "nybble/models/weight_source.h"

namespace nybble {

// A model that is being recorded, at a prefix of its tensors' names.
class Scope {
 public:
  // `source` is first called once the config has been read, so that a config's mistakes show before the
  // files'. Both must outlive the scope and those made from it.
  Scope(Model& model, const std::function<WeightSource&()>& source) : model_(&model), source_(&source) {}

  [[nodiscard]] Scope operator/(std::string_view name) const;
  [[nodiscard]] Scope operator/(int64_t index) const { return *this / std::to_string(index); }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Model& model() const { return *model_; }
  [[nodiscard]] Program& program() const { return model_->program; }
  [[nodiscard]] const Shard& shard() const { return model_->shard; }
  [[nodiscard]] WeightSource& source() const { return (*source_)(); }

  // This scope, with norms at and below it that multiply by `offset` + w for a stored weight w.
  [[nodiscard]] Scope with_norm_offset(float offset) const;
  // What the norm that this scope names multiplies by.
  [[nodiscard]] std::vector<float> norm_factors(int64_t size, VectorRole role = VectorRole::kNorm) const;
  [[nodiscard]] VectorId norm(int64_t size) const { return program().add_vector(norm_factors(size)); }
  // Of which the program keeps one copy, however many layers ask for it.
  [[nodiscard]] VectorId shared_vector(const std::vector<float>& values) const;
  // The tensor that this scope names, or nothing if it is not `present`.
  [[nodiscard]] std::vector<float> bias_if(bool present, const TensorShape& shape) const;
  // The linear modules `names` below this scope, each [rows, columns], as one weight.
  [[nodiscard]] WeightId projections(WeightKind kind, std::initializer_list<std::string_view> names,
                                     int64_t rows, int64_t columns, MatrixRole role,
                                     bool biased = false) const;
  // Notes whether the checkpoint calibrated it, and gives it the format that it has until quantize_weights().
  [[nodiscard]] WeightId add(Weight weight) const;

 private:
  Model* model_;
  const std::function<WeightSource&()>* source_;
  std::string name_;
  float norm_offset_ = 0;
};

}  // namespace nybble
