// One warp fills one token's slots, lane s holding slot s. Kernels are compiled for each of two routers, so
// that the plain softmax pays nothing for the others.
//
// Every load goes past L1: the direct down kernel routes before its wait, when L1 may hold older values.
#pragma once

#include "nybble/backends/cuda/moe/shared_expert.cuh"
#include "nybble/backends/cuda/moe/top_k.cuh"

namespace nybble::cuda {

constexpr int kNoExpert = -1;

struct Slot {
  int expert;  // its index in the weights; or kNoExpert, and then the weight is 0
  float weight;
};

// An unscaled softmax, over experts that are all in the weights.
struct SoftmaxRouter {
  static constexpr bool kFillsEverySlot = true;

  const float* logits;  // [tokens, experts]
  int64_t row_stride;
  int experts;
  int top_k;
  bool renormalize;

  __device__ int slots() const { return top_k; }

  // Only lane `slot` has the answer.
  __device__ int expert_of(int64_t token, int slot) const { return choose(token, slot + 1).expert; }

  __device__ Slot route(int64_t token) const {
    const Choice choice = choose(token, top_k);
    return {choice.expert, weigh(token, choice.merit)};
  }

  __device__ Choice choose(int64_t token, int count) const {
    const float* row = logits + token * row_stride;
    const auto key_of = [&](int expert) { return expert < experts ? ordered_key(__ldcg(row + expert)) : 0; };
    return choose_experts(key_of, experts, count);
  }

  // The weight of this lane's choice, once all top_k are made.
  __device__ float weigh(int64_t token, float logit) const {
    const float largest = __shfl_sync(kAllLanes, logit, 0);
    const float own = lane_index() < top_k ? __expf(logit - largest) : 0;
    if (renormalize) return own * fast_reciprocal(warp_sum(own));
    float total = 0;
    for (int expert = lane_index(); expert < experts; expert += 32) {
      total += __expf(__ldcg(logits + token * row_stride + expert) - largest);
    }
    return own * fast_reciprocal(warp_sum(total));
  }
};

// Any score, a table's or the caller's own choices, an expert map and a shared expert.
struct GeneralRouter {
  static constexpr bool kFillsEverySlot = false;

  SoftmaxRouter plain;        // with `expert_ids`, its logits are their weights
  const int32_t* expert_ids;  // [tokens, top_k], or null
  const float* selection_bias;
  const int32_t* expert_map;
  int routed_experts;
  float scale;
  RouterScore score;
  bool shared_expert;  // whether it has a slot
  SharedExpert shared;
  TokenRouting by_token;

  __device__ int slots() const { return plain.top_k + (shared_expert ? 1 : 0); }

  // Only lane `slot` has the answer.
  __device__ int expert_of(int64_t token, int slot) const {
    if (slot == plain.top_k) return routed_experts;
    return held_expert(choose(token, slot + 1).expert);
  }

  __device__ Slot route(int64_t token) const {
    const Choice choice = choose(token, plain.top_k);
    const int expert = held_expert(choice.expert);
    const float weight = weigh(token, choice);
    if (shared_expert && lane_index() == plain.top_k) return {routed_experts, shared.weight(token)};
    return {expert, expert == kNoExpert ? 0 : weight};
  }

  __device__ int held_expert(int expert) const {
    if (expert < 0 || expert >= plain.experts) return kNoExpert;
    if (expert_map != nullptr) expert = __ldcg(expert_map + expert);
    return expert >= 0 && expert < routed_experts ? expert : kNoExpert;
  }

 private:
  // Lanes from `count` on get an expert out of range. The merit of a caller's choice is its weight.
  __device__ Choice choose(int64_t token, int count) const {
    const float* row = plain.logits + token * plain.row_stride;
    if (expert_ids != nullptr) {
      if (lane_index() >= count) return {kNoExpert, 0};
      return {__ldcg(expert_ids + token * plain.top_k + lane_index()), __ldcg(row + lane_index())};
    }
    if (by_token.table != nullptr) {
      return {lane_index() < count ? by_token.experts_of(token, plain.top_k)[lane_index()] : kNoExpert, 0};
    }
    if (selection_bias == nullptr) return plain.choose(token, count);  // logits rank as their scores do
    const auto key_of = [&](int expert) {
      const int inside = min(expert, plain.experts - 1);  // no branch, so that a lane's loads overlap
      const float merit = __fadd_rn(score_of(__ldcg(row + inside)), __ldcg(selection_bias + inside));
      return expert == inside ? ordered_key(merit) : 0;
    };
    return choose_experts(key_of, plain.experts, count);
  }

  __device__ float weigh(int64_t token, Choice choice) const {
    if (expert_ids != nullptr) return choice.merit;
    if (score == RouterScore::kSoftmax) return scale * plain.weigh(token, choice.merit);
    float own = 0;
    if (lane_index() < plain.top_k)
      own = score_of(__ldcg(plain.logits + token * plain.row_stride + choice.expert));
    return scale * (plain.renormalize ? own * fast_reciprocal(warp_sum(own) + kScoreSumEpsilon) : own);
  }

  // Each rounding is spelled out: every inlined copy must give the same bits, or two kernels could disagree
  // on a token's experts.
  __device__ float score_of(float logit) const {
    constexpr float kLn2 = 0.693147181F;
    const float tail = fast_exp2(__fmul_rn(-fabsf(logit), kLog2E));
    const float sum = __fadd_rn(1, tail);
    const float sigmoid = __fmul_rn(logit > 0 ? 1 : tail, fast_reciprocal(sum));
    // log(1 + tail), by its series where the sum would lose a small tail.
    const float series = fmaf(fmaf(fmaf(fmaf(0.2F, tail, -0.25F), tail, 1 / 3.0F), tail, -0.5F), tail, 1);
    const float logarithm = tail < 0.0625F ? __fmul_rn(series, tail) : __fmul_rn(__log2f(sum), kLn2);
    float root;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(__fadd_rn(fmaxf(logit, 0), logarithm)));
    return score == RouterScore::kSigmoid ? sigmoid : root;
  }
};

template <class Router>
__device__ inline bool is_empty_slot(int expert) {
  return !Router::kFillsEverySlot && expert == kNoExpert;
}

inline GeneralRouter general_router(const MoeOp& op, const MoeOp::Arguments& arguments) {
  const RouterInput& input = arguments.router;
  const SoftmaxRouter plain{input.values.row<float>(0), input.values.row_stride,
                            static_cast<int>(op.router_experts()), op.top_k, op.renormalize};
  return {plain,
          input.chosen_by_caller ? input.expert_ids : nullptr,
          input.selection_bias,
          input.expert_map,
          static_cast<int>(op.routed_experts()),
          op.routing_scale,
          op.score,
          op.shared_expert,
          SharedExpert::of(arguments),
          input.by_token};
}

// Calls `use` with the simpler router that can do the work.
template <class Use>
void with_router(const MoeOp& op, const MoeOp::Arguments& arguments, const Use& use) {
  const GeneralRouter general = general_router(op, arguments);
  if (op.score == RouterScore::kSoftmax && op.routing_scale == 1 && !op.shared_expert &&
      !op.adds_shared_output && !arguments.router.chosen_by_caller && general.expert_map == nullptr) {
    return use(general.plain);
  }
  use(general);
}

}  // namespace nybble::cuda
