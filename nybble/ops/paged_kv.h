// What RoPE and attention share: head counts, the paged KV cache, and a step's ragged batch.
#pragma once

#include <cstdint>

#include "nybble/core/matrix_view.h"
#include "nybble/core/portable.h"

namespace nybble {

constexpr int kPageTokens = 16;

struct HeadShape {
  int query_heads = 0;
  int kv_heads = 0;
  int dimension = 0;

  // Query heads [h * group(), (h + 1) * group()) read KV head h.
  [[nodiscard]] NYBBLE_HOST_DEVICE int group() const { return query_heads / kv_heads; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t query_width() const { return int64_t{query_heads} * dimension; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t kv_width() const { return int64_t{kv_heads} * dimension; }
  bool operator==(const HeadShape&) const = default;
};

// One layer's cache. Keys and values are each [pages, kv_heads, kPageTokens, dimension]. Slots that no token
// has been written to may hold anything.
struct KvCacheView {
  void* keys = nullptr;
  void* values = nullptr;
  DType dtype = DType::kBFloat16;
};

// The tokens of one step: for each sequence, a run of consecutive positions. Pointers are device memory.
struct RaggedBatch {
  int32_t sequences = 0;
  int32_t longest_run = 0;                   // no sequence has more tokens in this step
  const int32_t* run_starts = nullptr;       // [sequences + 1] index of each sequence's first token
  const int32_t* token_sequences = nullptr;  // [tokens]
  const int32_t* positions = nullptr;        // [tokens]
  const int32_t* page_table = nullptr;       // [sequences, page_table_stride]
  int32_t page_table_stride = 0;

  // Offset, in elements, of one head's vector in KvCacheView::keys or values.
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t cache_offset(HeadShape heads, int sequence, int position,
                                                        int kv_head) const {
    const int64_t page = page_table[int64_t{sequence} * page_table_stride + position / kPageTokens];
    return ((page * heads.kv_heads + kv_head) * kPageTokens + position % kPageTokens) * heads.dimension;
  }
};

}  // namespace nybble
