#include "nybble/models/blocks/settings.h"

#include <cmath>

#include "nybble/models/blocks/rope_settings.h"

namespace nybble {
namespace {

// Settings that some runtime would act on, and that no block has.
void refuse_unsupported_settings(const Json& config, const FamilyDefaults& defaults) {
  const Json activation = config["hidden_act"];
  const std::string name = activation.text_or("silu");
  if (name != "silu" && name != "swish") activation.refuse_unsupported("silu");
  if (!config["is_causal"].boolean_or(true)) config["is_causal"].refuse_unsupported();
  for (const std::string_view key :
       {"attention_chunk_size", "attn_logit_softcapping", "clip_qkv", "dual_chunk_attention_config",
        "final_logit_softcapping", "per_layer_config", "rope_interleaved"}) {
    if (!config[key].is_unset()) config[key].refuse_unsupported();
  }
  const Json shared_width = config["shared_expert_intermediate_size"];
  if (!defaults.shared_expert && !shared_width.is_unset()) shared_width.refuse_unsupported();
}

HeadShape read_heads(const Json& config, int64_t hidden, int default_dimension) {
  const int64_t queries = config["num_attention_heads"].integer(1, kMaxHeads);
  const int64_t keys = config["num_key_value_heads"].integer_or(queries, 1, queries);
  if (queries % keys != 0) {
    config["num_key_value_heads"].refuse("is ", keys, ", which does not divide the ", queries,
                                         " attention heads");
  }
  const int64_t fallback = default_dimension != 0 ? default_dimension : hidden / queries;
  const int64_t dimension = config["head_dim"].integer_or(fallback, 2, kMaxHeadDimension);
  if (dimension < 2 || dimension > kMaxHeadDimension || dimension % 2 != 0) {
    config["head_dim"].refuse("comes to ", dimension, ", but must be an even number from 2 to ",
                              kMaxHeadDimension);
  }
  return {static_cast<int>(queries), static_cast<int>(keys), static_cast<int>(dimension)};
}

}  // namespace

DecoderSettings read_decoder(const Json& config, const FamilyDefaults& defaults) {
  refuse_unsupported_settings(config, defaults);
  DecoderSettings decoder;
  decoder.vocabulary = config["vocab_size"].integer(1, kMaxVocabulary);
  decoder.hidden = config["hidden_size"].integer(1, kMaxHidden);
  decoder.max_positions =
      config["max_position_embeddings"].integer_or(defaults.max_positions, 1, kMaxPositions);
  decoder.norm_epsilon =
      static_cast<float>(config["rms_norm_eps"].number_or(defaults.norm_epsilon, 1e-30, 1));
  AttentionSettings& attention = decoder.attention;
  attention.heads = read_heads(config, decoder.hidden, defaults.head_dimension);
  attention.scale = static_cast<float>(1 / std::sqrt(attention.heads.dimension));
  attention.norm_epsilon = decoder.norm_epsilon;
  attention.biases = config["attention_bias"].boolean_or(defaults.attention_biases);
  if (!defaults.own_rope) read_rope(config, defaults, decoder);
  decoder.layers = config["num_hidden_layers"].integer(1, kMaxLayers);
  decoder.tied_head = config["tie_word_embeddings"].boolean_or(false);
  return decoder;
}

MlpSettings read_mlp(const Json& config) { return {config["intermediate_size"].integer(1, kMaxWidth)}; }

ExpertSettings read_experts(const Json& config, const DecoderSettings& decoder, std::string_view width_key) {
  const Json key = config["n_routed_experts"] ? config["n_routed_experts"]
                                              : config.either("num_experts", "num_local_experts");
  const int64_t count = key.integer(1, kMaxExperts);
  if (config["num_local_experts"].integer_or(count, 1, kMaxExperts) != count)
    key.refuse("disagrees with num_local_experts");
  if (count * decoder.layers > kMaxExpertsInModel)
    key.refuse("gives the model more than ", kMaxExpertsInModel, " experts in all");
  return {
      .tensors = {count, config[width_key].integer(1, kMaxWidth)},
      .top_k = static_cast<int>(config.either("num_experts_per_tok", "experts_per_token").integer(1, count))};
}

std::vector<bool> read_sparse_layers(const Json& config, int64_t layers) {
  const int64_t step = config["decoder_sparse_step"].integer_or(1, 1, kMaxLayers);
  std::vector<bool> sparse(layers);
  for (int64_t index = 0; index < layers; ++index) sparse[index] = (index + 1) % step == 0;
  for (const Json& dense : config["mlp_only_layers"].elements()) {
    if (const int64_t index = dense.integer(0, kMaxLayers); index < layers) sparse[index] = false;
  }
  return sparse;
}

std::vector<bool> read_hashed_layers(const Json& config, int64_t layers) {
  const Json types = config["mlp_layer_types"];
  std::vector<bool> hashed;
  for (const Json& type : types.elements()) {
    hashed.push_back(type.text() == "hash_moe");
    if (!hashed.back() && type.text() != "moe") type.refuse_unsupported("hash_moe and moe");
  }
  if (!types)
    hashed.resize(config["num_hash_layers"].integer_or(3, 0, kMaxLayers), true);
  else if (std::ssize(hashed) != layers)
    types.refuse("has ", hashed.size(), " entries for ", layers, " layers");
  hashed.resize(layers, false);
  return hashed;
}

std::vector<Json> read_layer_types(const Json& config, int64_t layers) {
  std::vector<Json> types = config["layer_types"].elements();
  if (config["layer_types"] && std::ssize(types) != layers) {
    config["layer_types"].refuse("has ", types.size(), " entries for ", layers, " layers");
  }
  return types;
}

int read_window(const Json& config, int fallback) {
  const Json window = config["sliding_window"];
  return window.is_null() ? 0 : static_cast<int>(window.integer_or(fallback, 1, kMaxPositions));
}

std::vector<int> read_windows(const Json& config, const DecoderSettings& decoder, int window,
                              const std::function<bool(int64_t)>& slides) {
  const std::vector<Json> types = read_layer_types(config, decoder.layers);
  std::vector<int> windows;
  for (int64_t layer = 0; layer < decoder.layers; ++layer) {
    const bool sliding = types.empty() ? slides(layer) : types[layer].text() == "sliding_attention";
    windows.push_back(sliding ? window : 0);
    if (types.empty() || types[layer].text() == "full_attention") continue;
    if (!sliding) types[layer].refuse_unsupported("full_attention and sliding_attention");
    if (window == 0) types[layer].refuse("is sliding_attention, but the model has no sliding window");
  }
  return windows;
}

void refuse_windows(const Json& config, const DecoderSettings& decoder) {
  const int window = config["use_sliding_window"].boolean_or(true) ? read_window(config, 0) : 0;
  if (window != 0 && window < decoder.max_positions) {
    config["sliding_window"].refuse("is ", window, ", but this architecture has no sliding window");
  }
  read_windows(config, decoder, 0, [](int64_t) { return false; });
}

}  // namespace nybble
