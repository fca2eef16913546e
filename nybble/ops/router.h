#pragma once

#include <cstdint>

#include "nybble/core/matrix_view.h"
#include "nybble/ops/embedding.h"

namespace nybble {

// How a router's logits become scores.
enum class RouterScore : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// Added to a sum of sigmoid or softplus scores before dividing by it, as DeepSeek does: all may be zero.
constexpr float kScoreSumEpsilon = 1e-20F;

// Hash routing: a token's id names its experts, and the logits only weigh them. An expert that a row names
// twice counts twice.
struct TokenRouting {
  const int32_t* table = nullptr;      // [vocabulary, top_k], each below the router's number of experts
  const int32_t* token_ids = nullptr;  // [tokens], with `draws` as EmbeddingOp takes them
  const int32_t* draws = nullptr;

  // [top_k]
  [[nodiscard]] NYBBLE_HOST_DEVICE const int32_t* experts_of(int64_t token, int top_k) const {
    return table + int64_t{resolved_token_id(token_ids[token], draws)} * top_k;
  }
};

// All that decides a call's routing, in device memory.
struct RouterInput {
  // float32: the logits [tokens, router experts], or the weights of the caller's choices [tokens, top_k].
  MatrixView values;
  // The caller's weights are neither renormalised nor scaled, and an id out of range adds nothing.
  bool chosen_by_caller = false;
  const int32_t* expert_ids = nullptr;    // dense [tokens, top_k], if chosen_by_caller
  const float* selection_bias = nullptr;  // [router experts] or null; added to scores for choosing only
  const int32_t* expert_map = nullptr;    // [router experts] or null; each one's index in the weights, or -1
  // float32 [tokens, 1], if the shared expert is gated: its weight is their sigmoid.
  MatrixView shared_logits = {};
  TokenRouting by_token = {};
};

}  // namespace nybble
