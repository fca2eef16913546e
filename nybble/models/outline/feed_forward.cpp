#include "nybble/models/outline/feed_forward.h"

namespace nybble {
namespace {

int64_t width_of(const Json& width) { return width.integer(1, kMaxWidth); }

FeedForwardOutline experts(const OutlineSettings& config, std::string_view count_key,
                           std::string_view width_key) {
  // transformers takes these spellings for one another.
  const int64_t count = config.first_of({count_key, "num_experts", "num_local_experts", "n_routed_experts"})
                            .integer(1, kMaxExperts);
  return {.width = width_of(config[width_key]),
          .experts = count,
          .top_k = config.first_of({"num_experts_per_tok", "num_experts_per_token"}).integer(1, count)};
}

FeedForwardOutline with_shared_experts(const OutlineSettings& config, std::string_view count_key) {
  FeedForwardOutline outline = experts(config, count_key, "moe_intermediate_size");
  const Json shared = config.first_of({"n_shared_experts", "num_shared_experts"});
  outline.shared_width = outline.width * shared.integer_or(0, 0, kMaxWidth / outline.width);
  return outline;
}

bool is_leading_dense_layer(const OutlineSettings& config, int64_t layer) {
  return layer < config["first_k_dense_replace"].integer_or(0, 0, kMaxLayers);
}

bool ends_period(const Json& period, int64_t layer) {
  return (layer + 1) % period.integer_or(1, 1, kMaxLayers) == 0;
}

}  // namespace

FeedForwardOutline dense_feed_forward(const OutlineSettings& config, int64_t /*layer*/) {
  return {width_of(config["intermediate_size"])};
}

FeedForwardOutline mixtral_feed_forward(const OutlineSettings& config, int64_t /*layer*/) {
  return experts(config, "num_local_experts", "intermediate_size");
}

FeedForwardOutline qwen2_moe_feed_forward(const OutlineSettings& config, int64_t layer) {
  const bool sparse =
      ends_period(config["decoder_sparse_step"], layer) && !lists_layer(config["mlp_only_layers"], layer);
  if (!sparse) return dense_feed_forward(config, layer);
  FeedForwardOutline outline = experts(config, "num_experts", "moe_intermediate_size");
  outline.shared_width = config["shared_expert_intermediate_size"].integer(0, kMaxWidth);
  return outline;
}

FeedForwardOutline deepseek_feed_forward(const OutlineSettings& config, int64_t layer) {
  // transformers ignores this key, and DeepSeek's own code does not.
  static_cast<void>(config["moe_layer_freq"].integer_or(1, 1, 1));
  if (is_leading_dense_layer(config, layer)) return dense_feed_forward(config, layer);
  return with_shared_experts(config, "n_routed_experts");
}

FeedForwardOutline kimi_feed_forward(const OutlineSettings& config, int64_t layer) {
  const bool dense = config["mlp_layer_types"] ? config.of_layer("mlp_layer_types", layer).text() != "sparse"
                                               : is_leading_dense_layer(config, layer);
  if (dense) return dense_feed_forward(config, layer);
  FeedForwardOutline outline = with_shared_experts(config, "num_experts");
  outline.latent = config["routed_expert_hidden_size"].integer_or(0, 1, kMaxHidden);
  return outline;
}

FeedForwardOutline llama4_feed_forward(const OutlineSettings& config, int64_t layer) {
  const bool sparse = config["moe_layers"] ? lists_layer(config["moe_layers"], layer)
                                           : ends_period(config["interleave_moe_layer_step"], layer);
  if (!sparse) return {width_of(config["intermediate_size_mlp"])};
  FeedForwardOutline outline = mixtral_feed_forward(config, layer);
  outline.shared_width = outline.width;
  return outline;
}

}  // namespace nybble
