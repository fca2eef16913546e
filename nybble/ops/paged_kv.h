// What RoPE and attention share: head counts, the paged KV cache, and a step's ragged batch.
#pragma once

#include <cstdint>

#include "nybble/core/matrix_view.h"
#include "nybble/core/portable.h"
#include "nybble/formats/kv_format.h"

namespace nybble {

constexpr int kPageTokens = 16;
// Where a row stands for several tokens, its page spans this many.
constexpr int kCompressedPageTokens = 128;

struct HeadShape {
  int query_heads = 0;
  int kv_heads = 0;
  int dimension = 0;
  bool gated = false;  // each query is followed by a gate as wide, whose sigmoid multiplies the head's output

  // Query heads [h * group(), (h + 1) * group()) read KV head h.
  [[nodiscard]] NYBBLE_HOST_DEVICE int group() const { return query_heads / kv_heads; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t query_width() const { return int64_t{query_heads} * dimension; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t kv_width() const { return int64_t{kv_heads} * dimension; }

  // A token's projections: the queries, each with any gate, then the keys and then the values.
  [[nodiscard]] NYBBLE_HOST_DEVICE int query_stride() const { return gated ? 2 * dimension : dimension; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t first_key_column() const {
    return int64_t{query_heads} * query_stride();
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int64_t qkv_width() const { return first_key_column() + 2 * kv_width(); }
  bool operator==(const HeadShape&) const = default;
};

// A layer's keys are [pages, kv_heads] head pages, and so are its values. A head page is kPageTokens rows of
// codes, and then as many rows of block scales.
struct KvLayout {
  KvFormat format;
  int kv_heads;
  int row_bytes;   // of codes
  int row_scales;  // a byte each

  NYBBLE_HOST_DEVICE constexpr KvLayout(KvFormat stored, HeadShape heads)
      : format(stored),
        kv_heads(heads.kv_heads),
        row_bytes(heads.dimension * code_bits(stored) / 8),
        row_scales(block_size(stored) > 0 ? heads.dimension / block_size(stored) : 0) {}

  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int scales_offset() const { return kPageTokens * row_bytes; }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int head_page_bytes() const {
    return kPageTokens * (row_bytes + row_scales);
  }
  [[nodiscard]] constexpr int64_t page_bytes() const { return int64_t{kv_heads} * head_page_bytes(); }

  // `tensor` is KvCacheView::keys or values.
  [[nodiscard]] NYBBLE_HOST_DEVICE KvRow row(void* tensor, int64_t page, int kv_head, int slot) const {
    uint8_t* start = static_cast<uint8_t*>(tensor) + (page * kv_heads + kv_head) * head_page_bytes();
    return {start + slot * row_bytes, start + scales_offset() + slot * row_scales};
  }
};

// A layer's tensor scales. Both are normal positive numbers, and 1 for a format that has none.
struct KvScales {
  float keys = 1;
  float values = 1;
};

// One layer's cache, as KvLayout describes. Slots that no token has been written to may hold anything.
struct KvCacheView {
  void* keys = nullptr;
  void* values = nullptr;
  KvScales scales = {};
};

// The tokens of one step: for each sequence, a run of consecutive positions. Pointers are device memory.
// Fill it by copies, and not from a kernel: kernels read it before the one ahead of them has finished.
struct RaggedBatch {
  int32_t sequences = 0;
  const int32_t* run_starts =
      nullptr;  // [sequences + 1] index of each one's first token; the last runs may be empty
  const int32_t* token_sequences = nullptr;  // [tokens]
  const int32_t* positions = nullptr;        // [tokens]
  const int32_t* page_table = nullptr;       // [sequences, page_table_stride]
  int32_t page_table_stride = 0;
  // This many of the first sequences each have one token, or one and a draft; and so many tokens in all.
  int32_t short_runs = 0;
  int32_t short_tokens = 0;
  // Among the other runs, the most tokens in one, and the most before one; 0 if unknown. They guide how a
  // launch shares out its work, and any values give right results.
  int32_t longest_prompt = 0;
  int32_t longest_prompt_context = 0;

  [[nodiscard]] NYBBLE_HOST_DEVICE const int32_t* pages_of(int sequence) const {
    return page_table + int64_t{sequence} * page_table_stride;
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE KvRow cache_row(const KvLayout& layout, void* tensor, int sequence,
                                                   int position, int kv_head) const {
    return layout.row(tensor, pages_of(sequence)[position / kPageTokens], kv_head, position % kPageTokens);
  }
};

}  // namespace nybble
