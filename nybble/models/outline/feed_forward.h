// What follows attention in each kind of layer: a gated MLP, or experts.
#pragma once

#include "nybble/models/outline/settings.h"

namespace nybble {

struct FeedForwardOutline {
  int64_t width = 0;    // of the MLP, or of one expert
  int64_t experts = 0;  // none in a dense layer
  int64_t top_k = 0;
  int64_t shared_width = 0;  // of an MLP beside the experts, if there is one
  int64_t latent = 0;        // the width of the experts' input, if a projection narrows it
};

FeedForwardOutline dense_feed_forward(const OutlineSettings& config, int64_t layer);
FeedForwardOutline mixtral_feed_forward(const OutlineSettings& config, int64_t layer);
FeedForwardOutline qwen2_moe_feed_forward(const OutlineSettings& config, int64_t layer);
FeedForwardOutline deepseek_feed_forward(const OutlineSettings& config, int64_t layer);
FeedForwardOutline kimi_feed_forward(const OutlineSettings& config, int64_t layer);
FeedForwardOutline llama4_feed_forward(const OutlineSettings& config, int64_t layer);

}  // namespace nybble
