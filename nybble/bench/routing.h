// Router logits on the host: which experts they touch, and random ones that keep caches cold.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nybble/ops/moe.h"

namespace nybble::bench {

// For each expert, whether it is among the top_k of some row of the row-major [tokens, experts] logits.
std::vector<bool> touched_experts(const MoeOp& op, std::span<const float> logits);

// Routings for successive calls on one set of weights. Each is random, but its experts are
// renamed so that it touches the ones that have gone unused for longest. Independent routings would reuse an
// expert at once now and then, and avoiding that with more sets of weights would take tens of gigabytes.
class RoutingRotation {
 public:
  // With a `skew` above 0, the r-th most popular expert is drawn in proportion to r^-skew. If `balanced`,
  // tokens take the experts in turn.
  RoutingRotation(const MoeOp& op, uint64_t seed, double skew = 0, bool balanced = false);

  struct Routing {
    std::vector<float> logits;  // [tokens, experts]
    int64_t experts_touched = 0;
  };

  Routing next(int64_t tokens);

 private:
  MoeOp op_;
  uint64_t seed_;
  float skew_;
  bool balanced_;
  uint64_t calls_ = 0;
  std::vector<int64_t> queue_;  // every expert, the least recently used first
};

}  // namespace nybble::bench
