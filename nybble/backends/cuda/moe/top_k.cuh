// Chooses one token's experts with one warp.
#pragma once

#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

// Lane s holds the token's choice for slot s.
struct Choice {
  int expert = 0;
  float merit = 0;  // what it ranked by
};

namespace detail {

struct Ranked {
  uint32_t key = 0;
  int expert = kMostExperts;

  // Offer experts in ascending order, so that ties go to the lower index.
  __device__ void offer(uint32_t other_key, int other_expert) {
    if (other_key > key) *this = {other_key, other_expert};
  }

  __device__ Ranked best_of_warp() const {
    const uint32_t best = integer_max(key);
    return {best, integer_min(key == best ? expert : kMostExperts)};
  }
};

// Each lane sorts its own experts, so that a round only compares the lanes' first ones.
template <int kPerLane, class KeyOf>
__device__ inline Choice choose_from_registers(KeyOf key_of, int slots) {
  Ranked own[kPerLane];
#pragma unroll
  for (int index = 0; index < kPerLane; ++index) {
    const int expert = index * 32 + lane_index();
    own[index] = {key_of(expert), expert};
  }
#pragma unroll
  for (int pass = 0; pass < kPerLane; ++pass) {  // swaps of neighbours keep ties in order
#pragma unroll
    for (int index = pass % 2; index + 1 < kPerLane; index += 2) {
      const Ranked early = own[index];
      const Ranked late = own[index + 1];
      own[index] = late.key > early.key ? late : early;
      own[index + 1] = late.key > early.key ? early : late;
    }
  }
  Ranked chosen;
#pragma unroll 1
  for (int slot = 0; slot < slots; ++slot) {
    const Ranked best = own[0].best_of_warp();
    if (lane_index() == slot) chosen = best;
    const bool taken = own[0].expert == best.expert;
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      if (taken) own[index] = index + 1 < kPerLane ? own[index + 1] : Ranked{};
    }
  }
  return {chosen.expert, from_ordered_key(chosen.key)};
}

// For more experts than registers should hold: a lane keeps only its best, and reads its others again when
// that one is taken.
template <class KeyOf>
__device__ inline Choice choose_by_rereading(KeyOf key_of, int experts, int slots) {
  Ranked own;
#pragma unroll 8
  for (int expert = lane_index(); expert < experts; expert += 32) own.offer(key_of(expert), expert);
  Ranked chosen;
#pragma unroll 1
  for (int slot = 0; slot < slots; ++slot) {
    const Ranked best = own.best_of_warp();
    if (lane_index() == slot) chosen = best;
    const int owner = best.expert % 32;
    const int expert = lane_index() * 32 + owner;  // the warp shares out the owner's experts
    const uint32_t key = key_of(expert);
    Ranked next;
    if (key < best.key || (key == best.key && expert > best.expert)) next.offer(key, expert);
    next = next.best_of_warp();
    if (lane_index() == owner) own = next;
  }
  return {chosen.expert, from_ordered_key(chosen.key)};
}

}  // namespace detail

// The best `slots` experts, best first. Whatever the keys hold, the experts are distinct and in range.
// key_of(expert) gives an ordered_key, the same one each time, or 0 past the last expert.
template <class KeyOf>
__device__ inline Choice choose_experts(KeyOf key_of, int experts, int slots) {
  static_assert(kMostExperts <= 32 * 32);
  if (experts <= 32) return detail::choose_from_registers<1>(key_of, slots);
  if (experts <= 128) return detail::choose_from_registers<4>(key_of, slots);
  if (experts <= kMostExpertsInRegisters)
    return detail::choose_from_registers<kMostExpertsInRegisters / 32>(key_of, slots);
  return detail::choose_by_rereading(key_of, experts, slots);
}

}  // namespace nybble::cuda
