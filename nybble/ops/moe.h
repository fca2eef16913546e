#pragma once

#include <string>

#include "nybble/core/matrix_view.h"
#include "nybble/ops/activation.h"
#include "nybble/ops/packed_weight.h"

namespace nybble {

// A mixture-of-experts layer, from router logits to combined output:
//   output = Σ over the top_k experts of weight · (down · activation(gate_up · input + bias) + bias).
// Tied logits go to the lower index, and NaN ranks below every number.
struct MoeOp {
  static constexpr std::string_view kName = "moe";

  WeightShape gate_up;  // [experts, 2 * width, hidden], gated
  WeightShape down;     // [experts, hidden, width]
  int top_k = 1;
  // Weights are a softmax over the chosen experts if true, and over all experts if false.
  bool renormalize = true;
  GatedActivation activation = {};

  struct Arguments {
    MatrixView input;          // [tokens, hidden]
    MatrixView router_logits;  // [tokens, experts], float32
    PackedWeight gate_up;
    PackedWeight down;
    MatrixView output;  // [tokens, hidden]

    [[nodiscard]] int64_t tokens() const { return input.rows; }
  };

  [[nodiscard]] int64_t experts() const { return gate_up.experts; }
  [[nodiscard]] int64_t hidden() const { return gate_up.columns; }
  [[nodiscard]] int64_t width() const { return down.columns; }
  [[nodiscard]] int64_t bytes_per_expert() const {
    return gate_up.bytes_per_expert() + down.bytes_per_expert();
  }
  [[nodiscard]] double flops(int64_t tokens) const;
  // How many distinct experts `tokens` tokens touch, on average, under uniform routing.
  [[nodiscard]] double expected_experts(int64_t tokens) const;

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MoeOp&) const = default;
};

}  // namespace nybble
