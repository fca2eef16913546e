#pragma once

#include <string>

#include "nybble/core/matrix_view.h"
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

    [[nodiscard]] int64_t tokens() const { return output.rows; }
  };

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const EmbeddingOp&) const = default;
};

}  // namespace nybble
