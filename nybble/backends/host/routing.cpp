#include "nybble/backends/host/routing.h"

#include <algorithm>
#include <cmath>

namespace nybble::host {
namespace {

bool outranks(float logit, float other) { return logit > other || (std::isnan(logit) && !std::isnan(other)); }

// A softmax's is not yet divided by the sum, and is taken relative to the largest logit.
double score_of(RouterScore score, double logit, double largest = 0) {
  if (score == RouterScore::kSoftmax) return std::exp(logit - largest);
  if (score == RouterScore::kSigmoid) return 1 / (1 + std::exp(-logit));
  return std::sqrt(std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit))));
}

// An insertion sort that keeps the best top_k, with what they rank by as their weights. Experts arrive in
// order, so ties go to the lower index. Without a bias, logits rank as scores do, and do not saturate.
void choose_experts(const MoeOp& op, const float* logits, const float* bias, ExpertChoice* choices) {
  for (int32_t expert = 0; expert < op.router_experts(); ++expert) {
    const float merit = bias == nullptr
                            ? logits[expert]
                            : static_cast<float>(score_of(op.score, logits[expert])) + bias[expert];
    int place = expert < op.top_k ? expert : op.top_k;
    for (; place > 0 && outranks(merit, choices[place - 1].weight); --place) {
      if (place < op.top_k) choices[place] = choices[place - 1];
    }
    if (place < op.top_k) choices[place] = {expert, merit};
  }
}

void weigh_choices(const MoeOp& op, const float* logits, ExpertChoice* choices) {
  const double largest = logits[choices[0].expert];
  const auto score = [&](int64_t expert) { return score_of(op.score, logits[expert], largest); };
  const bool softmax = op.score == RouterScore::kSoftmax;
  double total = 0;
  if (op.renormalize) {
    if (!softmax) total = kScoreSumEpsilon;
    for (int rank = 0; rank < op.top_k; ++rank) total += score(choices[rank].expert);
  } else if (softmax) {
    for (int64_t expert = 0; expert < op.router_experts(); ++expert) total += score(expert);
  } else {
    total = 1;
  }
  for (int rank = 0; rank < op.top_k; ++rank) {
    choices[rank].weight = static_cast<float>(score(choices[rank].expert) / total * op.routing_scale);
  }
}

}  // namespace

void route_token(const MoeOp& op, const float* logits, ExpertChoice* choices, const float* selection_bias) {
  choose_experts(op, logits, selection_bias, choices);
  weigh_choices(op, logits, choices);
}

int32_t held_expert(const MoeOp& op, const int32_t* expert_map, int32_t expert) {
  if (expert < 0 || expert >= op.router_experts()) return kNoExpert;
  if (expert_map != nullptr) expert = expert_map[expert];
  return expert >= 0 && expert < op.routed_experts() ? expert : kNoExpert;
}

std::vector<int32_t> experts_in_router_order(const MoeOp& op, const int32_t* expert_map) {
  std::vector<int32_t> experts;
  std::vector<bool> listed(op.routed_experts());
  for (int32_t expert = 0; expert < op.router_experts(); ++expert) {
    const int32_t held = held_expert(op, expert_map, expert);
    if (held == kNoExpert || listed[held]) continue;
    listed[held] = true;
    experts.push_back(held);
  }
  if (op.shared_expert) experts.push_back(static_cast<int32_t>(op.routed_experts()));
  return experts;
}

float shared_weight(const MoeOp& op, const RouterInput& router, int64_t token) {
  if (!op.gates_shared) return 1;
  return static_cast<float>(score_of(RouterScore::kSigmoid, *router.shared_logits.row<float>(token)));
}

void fill_slots(const MoeOp& op, const RouterInput& router, int64_t token, ExpertChoice* slots) {
  const float* row = router.values.row<float>(token);
  if (op.routes_by_token) {
    const int32_t* experts = router.by_token.experts_of(token, op.top_k);
    for (int slot = 0; slot < op.top_k; ++slot) slots[slot].expert = experts[slot];
    weigh_choices(op, row, slots);
  } else if (!router.chosen_by_caller) {
    route_token(op, row, slots, router.selection_bias);
  }
  for (int slot = 0; slot < op.top_k; ++slot) {
    if (router.chosen_by_caller) slots[slot] = {router.expert_ids[token * op.top_k + slot], row[slot]};
    slots[slot].expert = held_expert(op, router.expert_map, slots[slot].expert);
  }
  if (op.shared_expert)
    slots[op.top_k] = {static_cast<int32_t>(op.routed_experts()), shared_weight(op, router, token)};
}

}  // namespace nybble::host
