// DeepSeek's configs and those that transformers saves have different keys for the same things.
#include <algorithm>
#include <array>
#include <bit>

#include "nybble/core/comma_separated.h"
#include "nybble/models/blocks/compressed_attention.h"
#include "nybble/models/blocks/rope_settings.h"

namespace nybble {
namespace {

constexpr int64_t kMaxChosenEntries = 1 << 14;

struct LayerType {
  std::string_view name;
  int ratio;
};

constexpr auto kLayerTypes = std::to_array<LayerType>(
    {{"sliding_attention", 0}, {"compressed_sparse_attention", 4}, {"heavily_compressed_attention", 128}});

int ratio_of_type(const Json& name) {
  const auto* type = std::ranges::find(kLayerTypes, name.text(), &LayerType::name);
  if (type == kLayerTypes.end()) name.refuse_unsupported(comma_separated(kLayerTypes, &LayerType::name));
  return type->ratio;
}

// `rope` is the config's RoPE settings.
int read_rotated(const Json& config, const Json& rope, int dimension) {
  constexpr double kUsualShare = 0.125;
  const auto elements = [&](const Json& share) {
    return static_cast<int>(dimension * share.number_or(kUsualShare, 0, 1));
  };
  const Json stated = config["qk_rope_head_dim"];
  const auto rotated =
      static_cast<int>(stated.integer_or(elements(config["partial_rotary_factor"]), 0, dimension));
  if (rotated == 0 || rotated % 8 != 0)
    stated.refuse("comes to ", rotated, ", but must be a positive multiple of 8");
  for (const Json& place : {config, rope["main"], rope["compress"]}) {
    const Json share = place["partial_rotary_factor"];
    if (share && elements(share) != rotated)
      share.refuse("rotates ", elements(share), " of a head's elements, but qk_rope_head_dim comes to ",
                   rotated);
  }
  return rotated;
}

// Scaling is for the compressed layers alone, unless the settings are given for each kind of layer.
void read_rotation(const Json& config, int64_t max_positions, CompressedAttentionSettings& settings) {
  const Json rope = config[config["rope_scaling"].is_unset() ? "rope_parameters" : "rope_scaling"];
  settings.rotated = read_rotated(config, rope, settings.dimension);
  const auto frequencies = [&](const Json& scaling, std::string_view kind, const Json& base,
                               double fallback) {
    const Json stated = rope[kind]["rope_theta"] ? rope[kind]["rope_theta"] : base;
    return read_rope_frequencies(scaling, stated.number_or(fallback, 2, 1e15), settings.rotated,
                                 max_positions);
  };
  settings.window_frequencies = frequencies(rope["main"], "main", config["rope_theta"], 10'000);
  settings.compressed_frequencies = frequencies(rope["compress"] ? rope["compress"] : rope, "compress",
                                                config["compress_rope_theta"], 160'000);
}

}  // namespace

CompressedAttentionSettings read_compressed_attention(const Json& config, const DecoderSettings& decoder) {
  const auto size = [&](std::string_view key, int fallback, int64_t greatest) {
    return static_cast<int>(config[key].integer_or(fallback, 1, greatest));
  };
  config["num_key_value_heads"].require_integer_or_missing(1);
  if (config["sliding_window"].is_null())
    config["sliding_window"].refuse_unsupported("a window in every layer");
  if (decoder.attention.biases) config["attention_bias"].refuse_unsupported();
  CompressedAttentionSettings settings{.heads = decoder.attention.heads.query_heads,
                                       .dimension = decoder.attention.heads.dimension,
                                       .window = size("sliding_window", 128, kMaxPositions),
                                       .query_rank = size("q_lora_rank", 1024, kMaxHidden),
                                       .output_groups = size("o_groups", 8, kMaxHeads),
                                       .output_rank = size("o_lora_rank", 1024, kMaxHidden),
                                       .index_heads = size("index_n_heads", 64, kMaxHeads),
                                       .index_dimension = size("index_head_dim", 128, kMaxHeadDimension),
                                       .index_top_k = size("index_topk", 512, kMaxChosenEntries),
                                       .norm_epsilon = decoder.norm_epsilon};
  if (settings.heads % settings.output_groups != 0) {
    config["o_groups"].refuse("is ", settings.output_groups, ", which does not divide the ", settings.heads,
                              " attention heads");
  }
  read_rotation(config, decoder.max_positions, settings);
  if (!std::has_single_bit(static_cast<unsigned>(settings.index_dimension)) ||
      settings.index_dimension < settings.rotated) {
    config["index_head_dim"].refuse("is ", settings.index_dimension,
                                    ", but must be a power of two that holds the ", settings.rotated,
                                    " rotated elements");
  }
  return settings;
}

std::vector<int> read_compression_ratios(const Json& config, int64_t layers) {
  for (const LayerType& type : kLayerTypes)
    config["compress_rates"][type.name].require_integer_or_missing(type.ratio);
  config["compress_rate_csa"].require_integer_or_missing(4);
  config["compress_rate_hca"].require_integer_or_missing(128);
  std::vector<int> ratios;
  for (const Json& type : read_layer_types(config, layers)) ratios.push_back(ratio_of_type(type));
  if (!ratios.empty()) return ratios;
  // Any further entries are the draft blocks'.
  const std::vector<Json> listed = config["compress_ratios"].elements();
  if (std::ssize(listed) < layers)
    config["compress_ratios"].refuse("has ", listed.size(), " entries for ", layers, " layers");
  for (const Json& ratio : std::span(listed).first(layers)) {
    ratios.push_back(static_cast<int>(ratio.integer(0, kMaxPositions)));
    if (std::ranges::count(kLayerTypes, ratios.back(), &LayerType::ratio) == 0)
      ratio.refuse_unsupported(comma_separated(kLayerTypes, &LayerType::ratio));
  }
  return ratios;
}

}  // namespace nybble
