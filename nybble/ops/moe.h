#pragma once

#include <string>

#include "nybble/core/matrix_view.h"
#include "nybble/ops/activation.h"
#include "nybble/ops/packed_weight.h"
#include "nybble/ops/router.h"

namespace nybble {

// A mixture-of-experts layer, from router logits to combined output:
//   output = Σ over the top_k experts of weight · (down · activation(gate_up · input + bias) + bias).
// Tied logits go to the lower index. NaN ranks above every number, and so makes its token's output NaN.
// A chosen expert that the weights do not hold adds nothing, but counts in the others' weights, so that the
// parts of a layer sum to the whole.
struct MoeOp {
  static constexpr std::string_view kName = "moe";

  WeightShape gate_up;  // [experts, 2 * width, hidden], gated
  WeightShape down;     // [experts, hidden, width]
  int top_k = 1;
  // Whether the chosen experts' scores are divided by their sum. For softmax scores, that gives a softmax
  // over the chosen experts instead of over all.
  bool renormalize = true;
  GatedActivation activation = {};
  RouterScore score = RouterScore::kSoftmax;
  float routing_scale = 1;      // multiplies the routing weights, after any renormalising
  int64_t expert_map_size = 0;  // 0 if the weights hold all the router's experts, in its order
  bool shared_expert = false;   // every token also takes the weights' last expert, with weight 1
  // Every token also takes a shared expert that the caller has run, which may have any width and format.
  bool adds_shared_output = false;
  bool gates_shared = false;     // either kind has a weight for each token, by RouterInput::shared_logits
  bool routes_by_token = false;  // RouterInput::by_token takes the place of top-k

  struct Arguments {
    MatrixView input;  // [tokens, hidden]
    RouterInput router;
    PackedWeight gate_up;
    PackedWeight down;
    MatrixView output;              // [tokens, hidden]
    MatrixView shared_output = {};  // [tokens, hidden], apart from `output`, if adds_shared_output

    [[nodiscard]] int64_t tokens() const { return input.rows; }
  };

  // The experts in the weights; those of them that are not shared; and those that the router chooses among.
  [[nodiscard]] int64_t experts() const { return gate_up.experts; }
  [[nodiscard]] int64_t routed_experts() const { return experts() - (shared_expert ? 1 : 0); }
  [[nodiscard]] int64_t router_experts() const {
    return expert_map_size > 0 ? expert_map_size : routed_experts();
  }
  // A token has a slot for each choice, and then one for the shared expert.
  [[nodiscard]] int slots() const { return top_k + (shared_expert ? 1 : 0); }
  [[nodiscard]] Activations activations() const { return gate_up.activations; }
  [[nodiscard]] bool allows_fp8() const { return activations() == Activations::kFp8; }
  [[nodiscard]] int64_t hidden() const { return gate_up.columns; }
  [[nodiscard]] int64_t width() const { return down.columns; }
  [[nodiscard]] int64_t bytes_per_expert() const {
    return gate_up.bytes_per_expert() + down.bytes_per_expert();
  }
  [[nodiscard]] int64_t bytes_per_decoded_token() const { return slots() * bytes_per_expert(); }
  [[nodiscard]] double flops(int64_t tokens) const;
  // How many of a token's slots name an expert in the weights, on average, under uniform routing.
  [[nodiscard]] double expected_slots() const;
  // How many distinct experts `tokens` tokens touch, on average, under uniform routing.
  [[nodiscard]] double expected_experts(int64_t tokens) const;

  [[nodiscard]] std::string describe() const;
  void validate_settings() const;  // the part of validate() that needs no arguments
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MoeOp&) const = default;
};

}  // namespace nybble
