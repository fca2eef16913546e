#include <numeric>

#include "nybble/models/blocks/blocks.h"
#include "nybble/models/blocks/cuts.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

// [experts, width, 2] → [experts, 2, width]
std::vector<float> gates_before_ups(const std::vector<float>& interleaved, int64_t width) {
  std::vector<float> values(interleaved.size());
  for (int64_t first = 0; first < std::ssize(values); first += 2 * width) {
    for (int64_t row = 0; row < width; ++row) {
      values[first + row] = interleaved[first + 2 * row];
      values[first + width + row] = interleaved[first + 2 * row + 1];
    }
  }
  return values;
}

// Writes float32 `logits` [tokens, experts].
void route(const Scope& module, Value input, const ExpertSettings& settings, Value logits) {
  const bool older =
      !settings.older_router.empty() && !module.source().stores((module / settings.router).name());
  const int64_t count = settings.tensors.count;
  const WeightId router =
      module.projections(WeightKind::kRouter, {older ? settings.older_router : settings.router}, count,
                         input.columns, MatrixRole::kRouter, settings.biases);
  module.program().body.push_back(product("router", input, router, logits));
}

void add_selection(const Scope& router, const ExpertSettings& settings, ExpertOperands& operands) {
  const int64_t count = settings.tensors.count;
  if (settings.hashed_vocabulary > 0) {
    operands.expert_table = add_expert_table(
        router.program(), router.source().expert_table((router / "tid2eid").name(),
                                                       settings.hashed_vocabulary, settings.top_k, count));
  } else if (settings.selection_bias) {
    operands.selection_bias = router.program().add_vector((router / "bias").bias_if(true, {count}));
  }
}

// Writes float32 `logit` [tokens, 1], whose sigmoid weighs the shared expert.
void gate_shared_expert(const Scope& module, Value input, Value logit) {
  const WeightId gate =
      module.projections(WeightKind::kRouter, {"shared_expert_gate"}, 1, input.columns, MatrixRole::kRouter);
  module.program().body.push_back(product("router", input, gate, logit));
}

// Every rank has every token, so no token need travel to its experts.
void keep_own_experts(const Scope& module, const ExpertTensors& tensors, ExpertOperands& operands) {
  if (!module.shard().by_expert) {
    const Slice own = own_share(module, "columns", tensors.width, column_unit(module, operands.down),
                                ", or enable_expert_parallel");
    keep_rows(module, operands.gate_up, {own});
    keep_columns(module, operands.down, own);
    return;
  }
  const Slice own = own_share(module, "experts", tensors.count);
  for (const WeightId weight : {operands.gate_up, operands.down}) keep_experts(module, weight, own);
  std::vector<int32_t> map(tensors.count, -1);
  std::iota(map.begin() + own.first, map.begin() + own.end(), 0);
  operands.expert_map = add_expert_table(module.program(), map);
}

}  // namespace

Value mix_experts(const Scope& module, Value input, const ExpertSettings& settings) {
  const ExpertTensors& tensors = settings.tensors;
  const bool shares = settings.shared_width > 0;
  const bool gates = shares && settings.gates_shared;
  // The shared expert's logit comes after the router's, so that one product can make them all.
  const Value logits = module.program().add_value(tensors.count + (gates ? 1 : 0), Precision::kFloat32);
  ExpertOperands operands{.input = input,
                          .router_logits = logits.slice(0, tensors.count),
                          .output = module.program().add_value(input.columns)};
  route(module, input, settings, operands.router_logits);
  add_selection(module / settings.router, settings, operands);
  if (gates) gate_shared_expert(module, input, logits.slice(tensors.count, 1));
  if (shares) {
    operands.shared_output = part_of_gated_mlp(
        module / settings.shared_module, input,
        {.width = settings.shared_width, .names = tensors.names, .limit = settings.activation.limit});
  }
  if (gates && operands.shared_output) operands.shared_logits = logits.slice(tensors.count, 1);

  const Scope experts = module / tensors.module;
  ExpertMatrices matrices = module.source().experts(module.name() + '.', tensors, input.columns);
  std::vector<float> bias =
      (experts / "gate_up_proj_bias").bias_if(settings.biases, {tensors.count, 2 * tensors.width});
  if (tensors.interleaved) bias = gates_before_ups(bias, tensors.width);
  operands.gate_up = module.add({WeightKind::kExperts,
                                 {.matrices = std::move(matrices.gate_up),
                                  .experts = tensors.count,
                                  .gated = true,
                                  .bias = std::move(bias)},
                                 {std::string(tensors.names.gate), std::string(tensors.names.up)},
                                 experts.name()});
  bias = (experts / "down_proj_bias").bias_if(settings.biases, {tensors.count, input.columns});
  operands.down =
      module.add({WeightKind::kExperts,
                  {.matrices = std::move(matrices.down), .experts = tensors.count, .bias = std::move(bias)},
                  {std::string(tensors.names.down)},
                  experts.name()});
  keep_own_experts(experts, tensors, operands);

  MoeOp op;
  op.top_k = settings.top_k;
  op.renormalize = settings.renormalize;
  op.activation = settings.activation;
  op.score = settings.score;
  op.routing_scale = settings.routing_scale;
  module.program().body.push_back(expert_products(op, operands));
  return sum_of_parts(module, operands.output);
}

}  // namespace nybble
