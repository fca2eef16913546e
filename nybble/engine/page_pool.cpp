#include "nybble/engine/page_pool.h"

#include <numeric>

#include "nybble/core/error.h"

namespace nybble {

PagePool::PagePool(int64_t pages) : capacity_(pages), free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

std::vector<int32_t> PagePool::take(int64_t count) {
  require(count <= available(), "the KV cache has room for ", available() * kPageTokens, " more tokens, not ",
          count * kPageTokens, "; wait for running requests to finish");
  std::vector<int32_t> pages(free_.rbegin(), free_.rbegin() + count);
  free_.resize(available() - count);
  return pages;
}

void PagePool::give_back(const std::vector<int32_t>& pages) {
  free_.insert(free_.end(), pages.rbegin(), pages.rend());
}

}  // namespace nybble
