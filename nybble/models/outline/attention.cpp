#include "nybble/models/outline/attention.h"

#include <algorithm>

#include "nybble/models/blueprint.h"

namespace nybble {
namespace {

int64_t head_count(const Json& count) { return count.integer(1, kMaxHeads); }
int64_t head_width(const Json& dimension) { return dimension.integer(1, kMaxHeadDimension); }
int64_t rank(const Json& width) { return width.integer(1, kMaxHidden); }

std::vector<Projection> grouped_query(const Json& config, int64_t hidden) {
  const int64_t heads = head_count(config["num_attention_heads"]);
  const int64_t dimension =
      config["head_dim"].integer_or(std::max<int64_t>(hidden / heads, 1), 1, kMaxHeadDimension);
  const int64_t keys = config["num_key_value_heads"].integer_or(heads, 1, heads) * dimension;
  const int64_t queries = heads * dimension;
  // The gate on attention's output comes out of the same projection as the queries.
  return {{"q_proj", config["attn_output_gate"].boolean_or(false) ? 2 * queries : queries, hidden},
          {"k_proj", keys, hidden},
          {"v_proj", keys, hidden},
          {"o_proj", hidden, queries}};
}

// Multi-head latent attention, as in DeepSeek-V3.
std::vector<Projection> latent(const Json& config, int64_t hidden) {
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
  return projections;
}

// Qwen3.5's gated DeltaNet.
std::vector<Projection> delta_net(const Json& config, int64_t hidden) {
  const int64_t keys = head_count(config["linear_num_key_heads"]) * head_width(config["linear_key_head_dim"]);
  const int64_t values =
      head_count(config["linear_num_value_heads"]) * head_width(config["linear_value_head_dim"]);
  return {{"in_proj_qkv", 2 * keys + values, hidden},
          {"in_proj_z", values, hidden},
          {"out_proj", hidden, values}};
}

// Without the first half of its output projection, which is a product for each group of heads.
std::vector<Projection> deepseek_v4(const Json& config, int64_t hidden) {
  const int64_t dimension = head_width(config["head_dim"]);
  const int64_t query_rank = rank(config["q_lora_rank"]);
  return {{"wq_a", query_rank, hidden},
          {"wq_b", head_count(config["num_attention_heads"]) * dimension, query_rank},
          {"wkv", dimension, hidden},
          {"wo_b", hidden, head_count(config["o_groups"]) * rank(config["o_lora_rank"])}};
}

}  // namespace

AttentionOutline outline_attention(const Json& config, int64_t hidden, int64_t layer) {
  if (config["o_lora_rank"]) return {"attn", deepseek_v4(config, hidden)};
  if (config["linear_attn_config"]) return {};
  const std::vector<Json> types = config["layer_types"].elements();
  const std::string type = layer < std::ssize(types) ? types[layer].text() : "full_attention";
  if (type == "linear_attention") {
    if (!config["linear_num_key_heads"]) return {};
    return {"linear_attn", delta_net(config, hidden)};
  }
  if (!type.ends_with("attention")) return {};
  return {"self_attn", config["kv_lora_rank"] ? latent(config, hidden) : grouped_query(config, hidden)};
}

}  // namespace nybble
