#pragma once

#include "nybble/ops/linear.h"
#include "nybble/ops/moe.h"
#include "nybble/program/program.h"

namespace nybble {

// output = input · weightᵀ + bias. Blocks record these one projection at a time, and fusion joins them.
// `settings` may give groups or an activation.
Node product(std::string_view role, Value input, WeightId weight, Value output,
             const LinearOp& settings = {});

// Keeps TokenRouting's table, or an expert map, among the program's vectors, bit for bit.
VectorId add_expert_table(Program& program, std::span<const int32_t> table);

struct ExpertOperands {
  Value input;
  Value router_logits;
  WeightId gate_up = {};
  WeightId down = {};
  Value output;
  // As MoeOp has them. A node reads these last, in this order.
  std::optional<Value> shared_logits = {};
  std::optional<Value> shared_output = {};
  std::optional<VectorId> selection_bias = {};
  std::optional<VectorId> expert_table = {};  // from add_expert_table()
  std::optional<VectorId> expert_map = {};    // likewise
};

// An MoE layer. The operands decide the weights' shapes, and what `settings` says of them is ignored.
Node expert_products(const MoeOp& settings, const ExpertOperands& operands);

}  // namespace nybble
