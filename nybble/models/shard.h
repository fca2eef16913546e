#pragma once

#include <algorithm>

#include "nybble/layers/weight_stack.h"

namespace nybble {

constexpr int64_t kMostRanks = 16;

// Which part of a model one process holds.
struct Shard {
  int64_t rank = 0;
  int64_t ranks = 1;
  bool by_expert = false;  // it holds some experts whole, instead of a part of each

  // This rank's run of `total` things, in whole units but for the last of all. It may be empty. No rank gets
  // more than the first, whose plan therefore bounds the others'.
  [[nodiscard]] Slice share_of(int64_t total, int64_t unit = 1) const {
    const int64_t units = ceil_div(total, unit);
    const auto start_of = [&](int64_t which) {
      return std::min(total, unit * (units / ranks * which + std::min(which, units % ranks)));
    };
    return {start_of(rank), start_of(rank + 1) - start_of(rank)};
  }
};

}  // namespace nybble
