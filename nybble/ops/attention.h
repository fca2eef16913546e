#pragma once

#include <optional>
#include <string>

#include "nybble/core/device_description.h"
#include "nybble/ops/paged_kv.h"
#include "nybble/ops/rope.h"

namespace nybble {

// Causal attention over the paged cache, which already holds this step's keys and values.
struct AttentionOp {
  static constexpr std::string_view kName = "attention";

  HeadShape heads;
  float scale = 1;  // multiplies query · key
  int window = 0;   // keys that a token sees, itself included; 0 for all
  KvFormat kv_format = KvFormat::kBFloat16;
  int longest_run = 0;  // that it is planned for, though any is computed rightly; 0 for prompts
  // Runs first, and may leave the queries as it found them. If longest_run is 1, no token may then need a key
  // that another token of the step writes.
  std::optional<RopeOp> rope = {};

  struct Arguments {
    MatrixView queries;            // [tokens, first_key_column], with any gates
    const float* sinks = nullptr;  // [query_heads], or null: exp(sink) joins the softmax denominator
    RaggedBatch batch;
    KvCacheView cache;
    MatrixView output;              // [tokens, query_width]
    bool skips_short_runs = false;  // their rows are left alone
    RopeOp::Arguments rope = {};  // with the same batch and cache; `queries` are the first columns of its qkv

    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t first_token() const {
      return skips_short_runs ? batch.short_tokens : 0;
    }
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t first_sequence() const {
      return skips_short_runs ? batch.short_runs : 0;
    }
    [[nodiscard]] int64_t tokens() const { return queries.rows - first_token(); }

    // These two divide a whole step between them.
    [[nodiscard]] Arguments only_short_runs() const;
    [[nodiscard]] Arguments after_short_runs() const;
  };

  [[nodiscard]] NYBBLE_HOST_DEVICE int first_visible_key(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const AttentionOp&) const = default;
};

}  // namespace nybble
