#pragma once

#include <string>

#include "nybble/core/matrix_view.h"
#include "nybble/core/portable.h"
#include "nybble/ops/packed_weight.h"

namespace nybble {

// A negative id stands for draws[~id], so that a step can be queued before the one before it has finished. A
// failed draw gives id 0. Its request is about to end.
NYBBLE_HOST_DEVICE inline int32_t resolved_token_id(int32_t id, const int32_t* draws) {
  if (id < 0) id = draws[~id];
  return id < 0 ? 0 : id;
}

// output[t] = multiplier · table[token_ids[t]]. The table is packed like any other weight, so a tied output
// head shares its memory.
struct EmbeddingOp {
  static constexpr std::string_view kName = "embedding";

  WeightShape table;  // [1, vocabulary, hidden], bf16
  float multiplier = 1;
  int copies = 1;  // of each row, side by side

  struct Arguments {
    const int32_t* token_ids = nullptr;  // [tokens], each below the vocabulary size
    PackedWeight table;
    MatrixView output;               // [tokens, copies * hidden], in float32 or the device's activation dtype
    const int32_t* draws = nullptr;  // see resolved_token_id()

    [[nodiscard]] int64_t tokens() const { return output.rows; }
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t row_of(int64_t token) const {
      return resolved_token_id(token_ids[token], draws);
    }
  };

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const EmbeddingOp&) const = default;
};

}  // namespace nybble
