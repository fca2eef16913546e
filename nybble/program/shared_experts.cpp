#include "nybble/program/shared_experts.h"

#include <algorithm>
#include <utility>

#include "nybble/ops/linear.h"
#include "nybble/ops/moe.h"

namespace nybble {
namespace {

bool can_join(const WeightStack& routed, const WeightStack& shared) {
  WeightShape one_expert = routed.shape();
  one_expert.experts = 1;
  return shared.shape() == one_expert && shared.columns == routed.columns &&
         shared.calibrated == routed.calibrated && routed.bias.empty() && shared.bias.empty();
}

void join(WeightStack& routed, WeightStack& shared) {
  std::ranges::move(std::exchange(shared.matrices, {}), std::back_inserter(routed.matrices));
  std::ranges::move(std::exchange(shared.uncut, {}), std::back_inserter(routed.uncut));
  ++routed.experts;
}

// One node that does the work of a gated product, a down product and the MoE layer that adds their result.
std::optional<Node> fold(Program& program, const Node& gate_up, const Node& down, const Node& experts) {
  const Call<MoeOp>* moe = experts.as<MoeOp>();
  if (moe == nullptr || gate_up.as<LinearOp>() == nullptr || down.as<LinearOp>() == nullptr) {
    return std::nullopt;
  }
  const Target target{program.weights};
  const MoeOp op = moe->op(target);
  const Uses& uses = experts.uses;
  if (!op.adds_shared_output || op.activation != gate_up.as<LinearOp>()->op(target).activation ||
      gate_up.uses.reads != std::vector{uses.reads.front()} || down.uses.reads != gate_up.uses.writes ||
      down.uses.writes != std::vector{uses.reads.back()}) {
    return std::nullopt;
  }
  WeightStack& routed_gate_up = program[uses.weights[0]].stack;
  WeightStack& routed_down = program[uses.weights[1]].stack;
  WeightStack& shared_gate_up = program[gate_up.uses.weights[0]].stack;
  WeightStack& shared_down = program[down.uses.weights[0]].stack;
  if (!can_join(routed_gate_up, shared_gate_up) || !can_join(routed_down, shared_down)) return std::nullopt;
  join(routed_gate_up, shared_gate_up);
  join(routed_down, shared_down);

  Node folded(experts.role, Call<MoeOp>{[apart = moe->op](const Target& settled) {
                                          MoeOp joined = apart(settled);
                                          joined.shared_expert =
                                              std::exchange(joined.adds_shared_output, false);
                                          return joined;
                                        },
                                        [apart = moe->arguments](const MoeOp& joined, Frame& frame) {
                                          MoeOp::Arguments arguments = apart(joined, frame);
                                          arguments.shared_output = {};
                                          return arguments;
                                        }});
  folded.uses.reads.pop_back();  // the shared output, which now needs no buffer
  return folded;
}

}  // namespace

void fold_shared_experts(Program& program) {
  std::vector<Node>& nodes = program.body;
  for (auto node = nodes.begin(); nodes.end() - node >= 3; ++node) {
    if (std::optional<Node> folded = fold(program, node[0], node[1], node[2])) {
      node = nodes.erase(node, node + 2);
      *node = *std::move(folded);
    }
  }
}

}  // namespace nybble
