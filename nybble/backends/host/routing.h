#pragma once

#include <cstdint>
#include <vector>

#include "nybble/ops/moe.h"

namespace nybble::host {

constexpr int32_t kNoExpert = -1;

struct ExpertChoice {
  int32_t expert = 0;
  float weight = 0;
};

// From one token's logits [router experts], writes its choices [top_k], best first. They are distinct experts
// of the router's whatever the logits hold.
void route_token(const MoeOp& op, const float* logits, ExpertChoice* choices,
                 const float* selection_bias = nullptr);

// The index in the weights of one of the router's experts, or kNoExpert.
int32_t held_expert(const MoeOp& op, const int32_t* expert_map, int32_t expert);

// The indices in the weights of all that the router can reach, once each, and then of a shared expert. Sums
// in this order do not depend on where an expert map puts the experts.
std::vector<int32_t> experts_in_router_order(const MoeOp& op, const int32_t* expert_map);

// What multiplies the output of a token's shared expert, whether or not that is in the weights.
float shared_weight(const MoeOp& op, const RouterInput& router, int64_t token);

// Writes one token's [slots]. Each names an expert by its index in the weights, or is kNoExpert.
void fill_slots(const MoeOp& op, const RouterInput& router, int64_t token, ExpertChoice* slots);

}  // namespace nybble::host
