#pragma once

#include <cstdint>
#include <vector>

#include "nybble/ops/paged_kv.h"

namespace nybble {

constexpr int64_t pages_for(int64_t tokens) { return ceil_div(tokens, kPageTokens); }

// The KV cache's free pages, by number. Pages that came back last go out first, so a host touches no more
// of its cache than its busiest moment needs.
class PagePool {
 public:
  explicit PagePool(int64_t pages);

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t available() const { return std::ssize(free_); }

  std::vector<int32_t> take(int64_t count);
  void give_back(const std::vector<int32_t>& pages);

 private:
  int64_t capacity_;
  std::vector<int32_t> free_;
};

}  // namespace nybble
