#include "nybble/program/products.h"

#include <algorithm>
#include <bit>

namespace nybble {

Node product(std::string_view role, Value input, WeightId weight, Value output, const LinearOp& settings) {
  return {role,
          Call<LinearOp>{
              [=](const Target& target) {
                LinearOp op = settings;
                op.weight = target.shape(weight);
                return op;
              },
              [=](const LinearOp&, Frame& frame) {
                return LinearOp::Arguments{frame.read(input), frame.weight(weight), frame.write(output)};
              }}};
}

VectorId add_expert_table(Program& program, std::span<const int32_t> table) {
  std::vector<float> words(table.size());
  std::ranges::transform(table, words.begin(), [](int32_t expert) { return std::bit_cast<float>(expert); });
  return program.add_vector(std::move(words));
}

Node expert_products(const MoeOp& settings, const ExpertOperands& operands) {
  const auto op = [=](const Target& target) {
    MoeOp settled = settings;
    settled.gate_up = target.shape(operands.gate_up);
    settled.down = target.shape(operands.down);
    settled.gates_shared = operands.shared_logits.has_value();
    settled.adds_shared_output = operands.shared_output.has_value();
    settled.routes_by_token = operands.expert_table.has_value();
    settled.expert_map_size = operands.expert_map ? operands.router_logits.columns : 0;
    return settled;
  };
  const auto arguments = [=](const MoeOp&, Frame& frame) {
    MoeOp::Arguments all{frame.read(operands.input),
                         {frame.read(operands.router_logits)},
                         frame.weight(operands.gate_up),
                         frame.weight(operands.down),
                         frame.write(operands.output)};
    if (operands.shared_logits) all.router.shared_logits = frame.read(*operands.shared_logits);
    if (operands.shared_output) all.shared_output = frame.read(*operands.shared_output);
    all.router.selection_bias = frame.vector(operands.selection_bias);
    all.router.expert_map = reinterpret_cast<const int32_t*>(frame.vector(operands.expert_map));
    all.router.by_token = {reinterpret_cast<const int32_t*>(frame.vector(operands.expert_table)),
                           frame.step().token_ids, frame.step().draws};
    return all;
  };
  return {"experts", Call<MoeOp>{op, arguments}};
}

}  // namespace nybble
