#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nybble/layers/arena.h"
#include "nybble/ops/moe.h"

namespace nybble::bench {

// An MoE layer to benchmark, as a user describes it.
struct MoeShape {
  std::string format = "nvfp4";  // nvfp4, mxfp4 or bf16
  int64_t hidden = 0;
  int64_t width = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  bool bias = false;
  std::string activation = "silu";  // silu, clamped-silu or gpt-oss
};

// The layers of well-known models, by name.
std::vector<std::pair<std::string_view, MoeShape>> named_moe_shapes();

// Refuses a shape that cannot be built, naming the field.
MoeOp make_moe_op(const MoeShape& shape, Activations activations = Activations::kAsGiven);

struct MoeWeightSet {
  PackedWeight gate_up;
  PackedWeight down;
};

// Sets of generated weights for one layer. A set has the same values on every device.
class GeneratedMoeWeights {
 public:
  GeneratedMoeWeights(Device& device, const MoeOp& op, bool bias, int64_t sets);

  [[nodiscard]] int64_t size() const { return std::ssize(sets_); }
  [[nodiscard]] const MoeWeightSet& operator[](int64_t index) const { return sets_[index]; }

 private:
  Arena arena_;
  std::vector<MoeWeightSet> sets_;
};

}  // namespace nybble::bench
