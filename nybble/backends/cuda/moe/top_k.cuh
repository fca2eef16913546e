// Chooses one token's experts with one warp.
#pragma once

#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

struct RouterView {
  const float* logits;  // [tokens, experts]
  int64_t row_stride;
  int experts;
  int top_k;
  bool renormalize;

  static RouterView of(const MoeOp& op, const MatrixView& logits) {
    return {logits.row<float>(0), logits.row_stride, static_cast<int>(op.experts()), op.top_k,
            op.renormalize};
  }
};

// Lane s holds the token's choice for slot s.
struct Choice {
  int expert = 0;
  float logit = 0;
};

namespace detail {

// Past L1: the direct down kernel reads logits before its wait, when L1 may still hold older ones.
__device__ inline uint32_t load_key(const float* logits, int expert, int experts) {
  return expert < experts ? ordered_key(__ldcg(logits + expert)) : 0;
}

struct Ranked {
  uint32_t key = 0;
  int expert = kMostExperts;

  // Offer experts in ascending order, so that ties go to the lower index.
  __device__ void offer(uint32_t other_key, int other_expert) {
    if (other_key > key) *this = {other_key, other_expert};
  }

  __device__ Ranked best_of_warp() const {
    const uint32_t best = __reduce_max_sync(kAllLanes, key);
    return {best, __reduce_min_sync(kAllLanes, key == best ? expert : kMostExperts)};
  }
};

template <int kPerLane>
__device__ inline Choice choose_from_registers(const float* logits, int experts, int slots) {
  uint32_t keys[kPerLane];
#pragma unroll
  for (int index = 0; index < kPerLane; ++index)
    keys[index] = load_key(logits, index * 32 + lane_index(), experts);
  Ranked chosen;
#pragma unroll 1
  for (int slot = 0; slot < slots; ++slot) {
    Ranked own;
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) own.offer(keys[index], index * 32 + lane_index());
    const Ranked best = own.best_of_warp();
    if (lane_index() == slot) chosen = best;
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      if (index * 32 + lane_index() == best.expert) keys[index] = 0;
    }
  }
  return {chosen.expert, from_ordered_key(chosen.key)};
}

// For more experts than registers should hold: a lane keeps only its best, and reads its others again when
// that one is taken.
__device__ inline Choice choose_by_rereading(const float* logits, int experts, int slots) {
  Ranked own;
#pragma unroll 8
  for (int expert = lane_index(); expert < experts; expert += 32)
    own.offer(load_key(logits, expert, experts), expert);
  Ranked chosen;
#pragma unroll 1
  for (int slot = 0; slot < slots; ++slot) {
    const Ranked best = own.best_of_warp();
    if (lane_index() == slot) chosen = best;
    const int owner = best.expert % 32;
    const int expert = lane_index() * 32 + owner;  // the warp shares out the owner's experts
    const uint32_t key = load_key(logits, expert, experts);
    Ranked next;
    if (key < best.key || (key == best.key && expert > best.expert)) next.offer(key, expert);
    next = next.best_of_warp();
    if (lane_index() == owner) own = next;
  }
  return {chosen.expert, from_ordered_key(chosen.key)};
}

}  // namespace detail

// The best `slots` experts, best first. Whatever the logits hold, the experts are distinct and in range.
__device__ inline Choice choose_experts(const RouterView& router, int64_t token, int slots) {
  static_assert(kMostExperts <= 32 * 32);
  const float* logits = router.logits + token * router.row_stride;
  if (router.experts <= 128) return detail::choose_from_registers<4>(logits, router.experts, slots);
  if (router.experts <= 256) return detail::choose_from_registers<8>(logits, router.experts, slots);
  return detail::choose_by_rereading(logits, router.experts, slots);
}

// The softmax weight of this lane's choice, once all top_k are made.
__device__ inline float routing_weight(const RouterView& router, int64_t token, Choice choice) {
  const float largest = __shfl_sync(kAllLanes, choice.logit, 0);
  const float own = lane_index() < router.top_k ? __expf(choice.logit - largest) : 0;
  if (router.renormalize) return own / warp_sum(own);
  float total = 0;
  for (int expert = lane_index(); expert < router.experts; expert += 32) {
    total += __expf(__ldcg(router.logits + token * router.row_stride + expert) - largest);
  }
  return own / warp_sum(total);
}

}  // namespace nybble::cuda
