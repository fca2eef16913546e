// DeepSeek-V4's attention, in three operations: store, select and attend. All heads share one row for each
// token of a window, and one "entry" for each `ratio` tokens of the whole context. A row is both key and
// value.
//
// To rotate at position p is to turn elements 2i and 2i + 1 of the last `rotated` by the float32 product of p
// and frequencies[i]. Rows that were never written may hold anything.
#pragma once

#include <string>

#include "nybble/core/device_description.h"
#include "nybble/formats/latent_rows.h"
#include "nybble/ops/paged_kv.h"

namespace nybble {

// At this ratio an entry also takes in the tokens of the one before, and an indexer chooses among entries.
constexpr int kIndexedRatio = 4;

// Rows of one kind for a step's sequences. Pointers are device memory, and the table is filled as a
// RaggedBatch's.
struct PagedRows {
  std::byte* pages = nullptr;
  const int32_t* page_table = nullptr;  // [sequences, page_table_stride]
  int32_t page_table_stride = 0;

  [[nodiscard]] NYBBLE_HOST_DEVICE uint8_t* row(int sequence, int index, int page_rows, int row_bytes) const {
    const int64_t page = page_table[int64_t{sequence} * page_table_stride + index / page_rows];
    return reinterpret_cast<uint8_t*>(pages) + (page * page_rows + index % page_rows) * row_bytes;
  }
};

// What a layer keeps. Those that its ratio does not call for are null.
struct LatentCache {
  PagedRows window = {};      // a LatentRow for each token
  PagedRows pending = {};     // pending_width() floats for each token
  PagedRows entries = {};     // a LatentRow for each entry
  PagedRows index_keys = {};  // an IndexRow for each entry
};

struct LatentShape {
  int dimension = 0;
  int rotated = 0;
  int window = 0;           // tokens that a token sees, itself included
  int ratio = 0;            // 0 for no entries, or else a power of two up to kCompressedPageTokens
  int index_dimension = 0;  // a power of two at kIndexedRatio, and otherwise 0
  KvFormat format = KvFormat::kFp8E4m3;
  float norm_epsilon = 1e-6F;

  [[nodiscard]] NYBBLE_HOST_DEVICE bool indexed() const { return ratio == kIndexedRatio; }
  // A token sees the entry that it completes.
  [[nodiscard]] NYBBLE_HOST_DEVICE int visible_entries(int position) const {
    return ratio > 0 ? (position + 1) / ratio : 0;
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int first_in_window(int position) const {
    return position >= window ? position - window + 1 : 0;
  }

  // A compressor whose entries are `size` wide takes this many values from a token, and then as many gates.
  [[nodiscard]] NYBBLE_HOST_DEVICE int compressor_width(int size) const {
    return indexed() ? 2 * size : size;
  }
  // The entries' compressor comes first, and then the index keys'.
  [[nodiscard]] NYBBLE_HOST_DEVICE int first_index_column() const { return 2 * compressor_width(dimension); }
  [[nodiscard]] NYBBLE_HOST_DEVICE int pending_width() const {
    return ratio > 0 ? 2 * compressor_width(dimension + index_dimension) : 0;
  }
  // The tokens that go into an entry.
  [[nodiscard]] NYBBLE_HOST_DEVICE int pending_tokens() const { return indexed() ? 2 * ratio : ratio; }

  [[nodiscard]] NYBBLE_HOST_DEVICE LatentRow row() const { return {format, dimension, rotated}; }
  [[nodiscard]] NYBBLE_HOST_DEVICE IndexRow index_row() const { return {format, index_dimension}; }

  [[nodiscard]] NYBBLE_HOST_DEVICE uint8_t* window_row(const LatentCache& cache, int sequence,
                                                       int position) const {
    return cache.window.row(sequence, position, kPageTokens, row().bytes());
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE float* pending_row(const LatentCache& cache, int sequence,
                                                      int position) const {
    return reinterpret_cast<float*>(cache.pending.row(sequence, position, kPageTokens, 4 * pending_width()));
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE uint8_t* entry_row(const LatentCache& cache, int sequence,
                                                      int entry) const {
    return cache.entries.row(sequence, entry, kCompressedPageTokens / ratio, row().bytes());
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE uint8_t* index_key(const LatentCache& cache, int sequence,
                                                      int entry) const {
    return cache.index_keys.row(sequence, entry, kCompressedPageTokens / kIndexedRatio, index_row().bytes());
  }

  [[nodiscard]] std::string describe() const;
  void validate() const;
  bool operator==(const LatentShape&) const = default;
};

// Writes all that a step's tokens leave in the cache.
//  - The window gets RMSNorm(latent) · norm, rotated at the token's position.
//  - `pending` gets the compressors' inputs as they are.
//  - A token that completes entry j has each compressor make it. Each channel is the sum of its tokens'
//  values,
//    weighted by the softmax of gate + position_bias[position % ratio] over those tokens. At kIndexedRatio,
//    the entry's own tokens give the second half of their values and gates, and the 4 before them, if any,
//    the first. The sum gets an RMSNorm, and is rotated at j · ratio. An index key then gets the Hadamard
//    transform / √size.
// A run reads from `pending` only the tokens before its first, so it may rewrite those of a rejected draft. A
// run that continues from pages which another run of the same step fills needs them written first, as
// `chained` says.
struct LatentStoreOp {
  static constexpr std::string_view kName = "latent_store";

  LatentShape shape;

  struct Compressor {
    const float* position_bias = nullptr;  // [ratio, compressor_width]
    const float* norm = nullptr;           // [its entries' size]
  };

  struct Arguments {
    MatrixView latent;                   // [tokens, dimension], float32
    MatrixView compressor_inputs;        // [tokens, pending_width], float32; unused at ratio 0
    const float* frequencies = nullptr;  // [rotated / 2]
    const float* norm = nullptr;         // [dimension]
    Compressor entries = {};
    Compressor index_keys = {};
    RaggedBatch batch;  // in all three operations, its page table is not used
    LatentCache cache;

    [[nodiscard]] int64_t tokens() const { return latent.rows; }
    // Whether the step has a prompt, which may start from a prefix that the same step computes. If not, the
    // three parts are independent, and may run at once.
    [[nodiscard]] bool chained() const { return batch.sequences > 1 && batch.short_runs < batch.sequences; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return tokens * (4 * shape.dimension + 8 * shape.pending_width() + shape.row().bytes());
  }
  [[nodiscard]] std::string describe() const { return shape.describe(); }
  void validate_settings() const { shape.validate(); }
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const LatentStoreOp&) const = default;
};

// The indexer. Each head's query is rotated, gets the Hadamard transform / √size, and is rounded as an
// IndexRow. An entry's score is Σ over heads of head_weight · max(query · key, 0). Of a token's visible
// entries, the top_k with the highest scores are written in ascending order. Ties go to the lower index, and
// NaN ranks above every number. A token that sees no more than top_k takes them all, and its row of `chosen`
// is left alone.
struct SelectEntriesOp {
  static constexpr std::string_view kName = "select_entries";

  LatentShape shape;
  int heads = 0;
  int top_k = 0;
  int max_context = 0;  // every position is below it

  struct Arguments {
    MatrixView queries;       // [tokens, heads * index_dimension]
    MatrixView head_weights;  // [tokens, heads], float32. A positive factor on them all would change nothing.
    const float* frequencies = nullptr;
    RaggedBatch batch;
    LatentCache cache;  // which already holds this step's keys
    MatrixView chosen;  // [tokens, top_k]: int32, in the place of float32

    [[nodiscard]] int64_t tokens() const { return queries.rows; }
  };

  [[nodiscard]] std::string describe() const;
  void validate_settings() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const SelectEntriesOp&) const = default;
};

// Each head's query gets an RMSNorm without weights, and is rotated. One softmax of query · row / √dimension
// covers the window and the token's entries, and exp(sink) joins its denominator. The output is rotated back,
// at minus the token's position.
struct LatentAttentionOp {
  static constexpr std::string_view kName = "latent_attention";

  LatentShape shape;
  int heads = 0;
  int top_k = 0;  // SelectEntriesOp's, if the shape is indexed; otherwise a token takes all that it sees

  struct Arguments {
    MatrixView queries;  // [tokens, heads * dimension]
    const float* frequencies = nullptr;
    const float* sinks = nullptr;  // [heads]
    RaggedBatch batch;
    LatentCache cache;  // which already holds this step's rows
    MatrixView chosen;  // SelectEntriesOp's, if the shape is indexed
    MatrixView output;  // as the queries, and apart from them

    [[nodiscard]] int64_t tokens() const { return queries.rows; }
  };

  // Whether a token's entries are those in `chosen`, rather than the first entries_taken().
  [[nodiscard]] NYBBLE_HOST_DEVICE bool selects(int position) const {
    return shape.indexed() && shape.visible_entries(position) > top_k;
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int entries_taken(int position) const {
    return selects(position) ? top_k : shape.visible_entries(position);
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int rows_taken(int position) const {
    return position + 1 - shape.first_in_window(position) + entries_taken(position);
  }
  // One of a token's rows_taken(): its entries, and then its window.
  [[nodiscard]] NYBBLE_HOST_DEVICE uint8_t* row_taken(const Arguments& arguments, int64_t token,
                                                      int index) const {
    const int sequence = arguments.batch.token_sequences[token];
    const int position = arguments.batch.positions[token];
    if (const int past = index - entries_taken(position); past >= 0)
      return shape.window_row(arguments.cache, sequence, shape.first_in_window(position) + past);
    return shape.entry_row(arguments.cache, sequence,
                           selects(position) ? arguments.chosen.row<int32_t>(token)[index] : index);
  }

  [[nodiscard]] std::string describe() const;
  void validate_settings() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const LatentAttentionOp&) const = default;
};

}  // namespace nybble
