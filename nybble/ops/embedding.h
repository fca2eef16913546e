#pragma once

#include <string>

#include "nybble/core/matrix_view.h"
#include "nybble/core/portable.h"
#include "nybble/ops/packed_weight.h"

namespace nybble {

// output[t] = multiplier · table[token_ids[t]]. The table is packed like any other weight, so a tied output
// head shares its memory.
struct EmbeddingOp {
  static constexpr std::string_view kName = "embedding";

  WeightShape table;  // [1, vocabulary, hidden], bf16
  float multiplier = 1;

  struct Arguments {
    const int32_t* token_ids = nullptr;  // [tokens], each below the vocabulary size
    PackedWeight table;
    MatrixView output;  // [tokens, hidden], float32
    // A negative id stands for draws[~id], so that a step can be queued before the one before it has
    // finished.
    const int32_t* draws = nullptr;

    [[nodiscard]] int64_t tokens() const { return output.rows; }
    // A failed draw reads row 0. Its request is about to end.
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t row_of(int64_t token) const {
      const int32_t id = token_ids[token] < 0 ? draws[~token_ids[token]] : token_ids[token];
      return id < 0 ? 0 : id;
    }
  };

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const EmbeddingOp&) const = default;
};

}  // namespace nybble
