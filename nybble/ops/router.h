#pragma once

#include <cstdint>

#include "nybble/core/matrix_view.h"

namespace nybble {

// How a router's logits become scores.
enum class RouterScore : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// Added to a sum of sigmoid or softplus scores before dividing by it, as DeepSeek does: all may be zero.
constexpr float kScoreSumEpsilon = 1e-20F;

// The float32 logits [tokens, router experts], with whatever else in device memory decides the routing.
struct RouterInput : MatrixView {
  RouterInput() = default;
  RouterInput(const MatrixView& logits) : MatrixView(logits) {}  // implicit: logits alone are a whole input

  // The caller's own choices: dense ids and float32 weights, both [tokens, top_k]. The weights take the
  // place of the logits, and are neither renormalised nor scaled. An id out of range adds nothing.
  static RouterInput chosen(const int32_t* ids, const MatrixView& weights) {
    RouterInput input(weights);
    input.chosen_by_caller = true;
    input.expert_ids = ids;
    return input;
  }

  bool chosen_by_caller = false;
  const int32_t* expert_ids = nullptr;
  const float* selection_bias = nullptr;  // [router experts] or null; added to scores for choosing only
  const int32_t* expert_map = nullptr;    // [router experts] or null; each one's index in the weights, or -1
};

}  // namespace nybble
