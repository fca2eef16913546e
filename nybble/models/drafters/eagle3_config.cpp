#include "nybble/models/drafters/eagle3_config.h"

#include <algorithm>

#include "nybble/ops/join.h"

namespace nybble {
namespace {

constexpr std::string_view kLayerIds = "eagle_aux_hidden_state_layer_ids";

// The first heads call themselves LlamaForCausalLM, and differ from one only by their draft_vocab_size.
void require_eagle3(const Json& config) {
  if (const Json type = config["speculators_model_type"]) {
    if (type.text() != "eagle3") type.refuse_unsupported("eagle3");
    return;
  }
  if (config["dflash_config"]) config["dflash_config"].refuse("belongs to a DFlash drafter, not to EAGLE-3");
  const std::vector<Json> names = config["architectures"].one_or_several();
  const bool named = !names.empty() && names.front().text().find("Eagle3") != std::string::npos;
  if (named || config["draft_vocab_size"] || config["eagle_config"]) return;
  const Json name = names.empty() ? config["model_type"] : names.front();
  name.refuse("is ", name.show(), ", which is not an EAGLE-3 head");
}

std::vector<int64_t> read_boundaries(const Json& config, int64_t layers) {
  const Json nested = config["eagle_config"];
  const bool lists_outputs = config[kLayerIds].is_unset() && !nested[kLayerIds].is_unset();
  const Json listed = lists_outputs       ? nested[kLayerIds]
                      : config[kLayerIds] ? config[kLayerIds]
                                          : nested["layer_ids"];
  std::vector<int64_t> boundaries;
  for (const Json& entry : listed.elements()) {
    const int64_t id = entry.integer(0, kMaxLayers);
    if (id > layers) {
      entry.refuse("is ", id, ", but the model has ", layers, " layers: this head is for another model");
    }
    boundaries.push_back(id);
  }
  if (boundaries.size() > JoinOp::kMostParts)
    listed.refuse("lists more than ", JoinOp::kMostParts, " layers");
  if (boundaries.empty()) {
    if (layers < 3)
      config[kLayerIds].refuse("is missing, and the usual ones need a model of 3 layers or more");
    boundaries = {2, layers / 2, layers - 3};
  } else if (lists_outputs && std::ranges::max(boundaries) < layers) {
    // These count layers' outputs from 0. A list that reaches `layers` cannot, and has boundaries already.
    for (int64_t& boundary : boundaries) ++boundary;
  }
  const Json count = config["num_aux_hidden_states"];
  if (count.integer_or(std::ssize(boundaries), 0, kMaxLayers) != std::ssize(boundaries))
    count.refuse("is ", count.show(), ", but ", boundaries.size(), " of the model's layers are named");
  return boundaries;
}

void read_layer(const Json& layer, Eagle3Settings& settings) {
  const std::string type = layer["model_type"].text_or("llama");
  if (type != "llama" && type != "qwen3") layer["model_type"].refuse_unsupported("llama and qwen3");
  DecoderSettings& decoder = settings.decoder;
  decoder = read_decoder(layer, {.head_dimension = type == "qwen3" ? 128 : 0});
  if (decoder.layers != 1) layer["num_hidden_layers"].refuse_unsupported("an EAGLE-3 head of one layer");
  decoder.attention.head_norms = type == "qwen3";
  const std::vector<Json> types = layer["layer_types"].elements();
  const bool slides = types.empty() ? layer["use_sliding_window"].boolean_or(false)
                                    : types.front().text() == "sliding_attention";
  if (slides) decoder.attention.window = read_window(layer, 4096);
  if (layer["logit_scale"].number_or(1, 0, 1e6) != 1) layer["logit_scale"].refuse_unsupported();
  settings.mlp = read_mlp(layer);
  settings.mlp.biases = layer["mlp_bias"].boolean_or(false);
}

void require_size(const Json& size, int64_t expected) {
  if (size.integer(1, kMaxVocabulary) != expected)
    size.refuse("is ", size.show(), ", but the model's is ", expected, ": this head is for another model");
}

}  // namespace

Eagle3Settings read_eagle3(const Json& config, const DecoderSettings& target,
                           std::vector<std::string>& warnings) {
  require_eagle3(config);
  const bool speculators = static_cast<bool>(config["speculators_model_type"]);
  const Json layer = speculators ? config["transformer_layer_config"] : config;
  const Json nested = config["eagle_config"];
  const auto setting = [&](std::string_view key) { return nested[key] ? nested[key] : config[key]; };

  Eagle3Settings settings;
  read_layer(layer, settings);
  require_size(layer["vocab_size"], target.vocabulary);
  if (nested["use_mtp_layernorm"].boolean_or(false)) nested["use_mtp_layernorm"].refuse_unsupported();
  if (setting("use_aux_hidden_state").boolean_or(true)) {
    require_size(config["target_hidden_size"] ? config["target_hidden_size"] : layer["hidden_size"],
                 target.hidden);
    settings.boundaries = read_boundaries(config, target.layers);
  } else {
    require_size(layer["hidden_size"], target.hidden);
  }
  if (const Json size = config["draft_vocab_size"])
    settings.draft_vocabulary = size.integer(1, target.vocabulary);
  if (const Json whole = setting("norm_before_fc")) settings.norm_before_fc = whole.boolean_or(false);
  if (const Json each = config.either("fc_norm", "use_aux_norm")) settings.fc_norm = each.boolean_or(false);
  settings.fc_bias = config["bias"].boolean_or(false);
  settings.norm_output = setting("norm_output").boolean_or(false);
  const Json normed_residual = setting("norm_before_residual");
  settings.norm_before_residual = normed_residual.boolean_or(speculators);
  if (speculators && !normed_residual) {
    warnings.push_back(concat(normed_residual.where(),
                              " is missing, and tools disagree on its default; taking true, as vLLM does. "
                              "If few drafts are accepted, set it to false"));
  }
  return settings;
}

// SpecForge's: the model's heads, 32000 tokens, and an MLP six times the hidden size beside experts.
Json typical_eagle3_config(const DecoderSettings& target, bool has_experts) {
  const HeadShape& heads = target.attention.heads;
  const int64_t layers = target.layers;
  return Json::parse(
      concat(R"({"num_hidden_layers": 1, "hidden_size": )", target.hidden, R"(, "intermediate_size": )",
             target.hidden * (has_experts ? 6 : 3), R"(, "num_attention_heads": )", heads.query_heads,
             R"(, "num_key_value_heads": )", heads.kv_heads, R"(, "head_dim": )", heads.dimension,
             R"(, "vocab_size": )", target.vocabulary, R"(, "draft_vocab_size": )",
             std::min<int64_t>(target.vocabulary, 32000), R"(, ")", kLayerIds, R"(": [)",
             std::min<int64_t>(2, layers), ", ", layers / 2, ", ", std::max<int64_t>(layers - 3, 0), "]}"),
      "the generated EAGLE-3 head");
}

}  // namespace nybble
