#include "nybble/models/outline/attention.h"

#include <algorithm>

namespace nybble {
namespace {

int64_t head_count(const Json& count) { return count.integer(1, kMaxHeads); }
int64_t head_width(const Json& dimension) { return dimension.integer(1, kMaxHeadDimension); }
int64_t rank(const Json& width) { return width.integer(1, kMaxHidden); }

AttentionOutline grouped_query(const OutlineSettings& config, int64_t inputs) {
  const int64_t hidden = config.hidden();
  const int64_t heads = head_count(config["num_attention_heads"]);
  const int64_t dimension =
      config["head_dim"].integer_or(std::max<int64_t>(hidden / heads, 1), 1, kMaxHeadDimension);
  const int64_t keys = config["num_key_value_heads"].integer_or(heads, 1, heads) * dimension;
  const int64_t queries = heads * dimension;
  return {{{"q_proj", queries, inputs},
           {"k_proj", keys, inputs},
           {"v_proj", keys, inputs},
           {"o_proj", hidden, queries}}};
}

bool is_typed_linear(const OutlineSettings& config, int64_t layer) {
  const Json type = config.of_layer("layer_types", layer);
  if (type.text() != "linear_attention" && type.text() != "full_attention") {
    type.refuse_unsupported("linear_attention and full_attention");
  }
  return type.text() == "linear_attention";
}

AttentionOutline kimi_delta(const OutlineSettings& config) {
  const Json nested = config["linear_attn_config"];
  const int64_t hidden = config.hidden();
  const int64_t dimension = head_width(nested["head_dim"] ? nested["head_dim"] : config["linear_head_dim"]);
  const int64_t width =
      dimension * head_count(nested["num_heads"] ? nested["num_heads"] : config["linear_num_heads"]);
  std::vector<Projection> projections = {{"q_proj", width, hidden},
                                         {"k_proj", width, hidden},
                                         {"v_proj", width, hidden},
                                         {"f_a_proj", dimension, hidden},
                                         {"f_b_proj", width, dimension}};
  if (nested["use_full_rank_gate"].boolean_or(false)) {
    projections.push_back({"g_proj", width, hidden});
  } else {
    projections.insert(projections.end(), {{"g_a_proj", dimension, hidden}, {"g_b_proj", width, dimension}});
  }
  projections.push_back({"o_proj", hidden, width});
  return {projections};
}

}  // namespace

AttentionOutline grouped_query_attention(const OutlineSettings& config, int64_t /*layer*/) {
  return grouped_query(config, config.hidden());
}

// Multi-head latent attention, as in DeepSeek-V3.
AttentionOutline latent_attention(const OutlineSettings& config, int64_t /*layer*/) {
  const int64_t hidden = config.hidden();
  const int64_t heads = head_count(config["num_attention_heads"]);
  const int64_t rotated = head_width(config["qk_rope_head_dim"]);
  const int64_t unrotated = head_width(config["qk_nope_head_dim"]);
  const int64_t values = head_width(config["v_head_dim"]);
  const int64_t kv_rank = rank(config["kv_lora_rank"]);
  const int64_t queries = heads * (rotated + unrotated);
  std::vector<Projection> projections = {{"q_proj", queries, hidden}};
  if (config["q_lora_rank"]) {
    const int64_t query_rank = rank(config["q_lora_rank"]);
    projections = {{"q_a_proj", query_rank, hidden}, {"q_b_proj", queries, query_rank}};
  }
  projections.insert(projections.end(), {{"kv_a_proj_with_mqa", kv_rank + rotated, hidden},
                                         {"kv_b_proj", heads * (unrotated + values), kv_rank},
                                         {"o_proj", hidden, heads * values}});
  return {projections};
}

// The first layer reads a token's embedding beside the state.
AttentionOutline eagle3_attention(const OutlineSettings& config, int64_t layer) {
  return grouped_query(config, (layer == 0 ? 2 : 1) * config.hidden());
}

AttentionOutline kimi_attention(const OutlineSettings& config, int64_t layer) {
  const Json delta_layers = config["linear_attn_config"]["kda_layers"];  // counted from 1
  if (delta_layers && !config["layer_types"] ? lists_layer(delta_layers, layer + 1)
                                             : is_typed_linear(config, layer)) {
    return kimi_delta(config);
  }
  AttentionOutline attention = latent_attention(config, layer);
  if (config["mla_use_output_gate"].boolean_or(false)) {
    const int64_t values = attention.projections.back().columns;
    attention.projections.push_back({"g_proj", values, config.hidden()});
  }
  return attention;
}

}  // namespace nybble
