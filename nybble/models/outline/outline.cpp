#include "nybble/models/outline/outline.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "nybble/checkpoint/quantization_scheme.h"
#include "nybble/checkpoint/text.h"
#include "nybble/models/families/families.h"
#include "nybble/models/outline/attention.h"

namespace nybble {
namespace {

// What a checkpoint calls its modules. Quantisation schemes pick modules by these names.
struct Naming {
  std::string_view model_type = {};
  std::string_view layers = "model.layers.";
  std::string_view head = "lm_head";
  std::string_view mlp = "mlp";
  std::string_view shared = "shared_experts";
};

constexpr auto kNamings = std::to_array<Naming>({
    {"deepseek_v4", "layers.", "head", "ffn"},
    {"llama4_text", "language_model.model.layers.", "language_model.lm_head", "feed_forward",
     "shared_expert"},
    {.model_type = "minimax_m2", .mlp = "block_sparse_moe"},
    {"mistral4", "language_model.model.layers.", "language_model.lm_head"},
    {.model_type = "mixtral", .mlp = "block_sparse_moe"},
    {.model_type = "qwen2_moe", .shared = "shared_expert"},
    {.model_type = "qwen3_5_moe_text", .layers = "model.language_model.layers.", .shared = "shared_expert"},
});

Naming naming_of(const Json& config) {
  const auto* known = std::ranges::find(kNamings, config["model_type"].text_or(""), &Naming::model_type);
  return known != kNamings.end() ? *known : Naming{};
}

// The first that is set; or else the first, so that an error names the usual key.
Json first_of(const Json& config, std::initializer_list<std::string_view> keys) {
  const auto* key = std::ranges::find_if(keys, [&](std::string_view name) { return bool{config[name]}; });
  return config[key != keys.end() ? *key : *keys.begin()];
}

class Outliner {
 public:
  // `config` is the language model's, which may be one part of config.json.
  Outliner(const Json& config, QuantizationScheme scheme, const ModelOptions& options)
      : config_(config),
        scheme_(std::move(scheme)),
        options_(options),
        naming_(naming_of(config)),
        activation_(first_of(config, {"hidden_act", "hidden_activation", "mlp_hidden_act"}).text_or("silu")),
        hidden_(config["hidden_size"].integer(1, kMaxHidden)),
        experts_(first_of(config, {"num_experts", "num_local_experts", "n_routed_experts"})
                     .integer_or(0, 0, kMaxExperts)) {}

  void fill(Outline& outline) {
    refuse_unknown_layouts();
    const int64_t layers = config_["num_hidden_layers"].integer(1, kMaxLayers);
    for (int64_t layer = 0; layer < layers; ++layer) add_layer(layer);
    const int64_t vocabulary = config_["vocab_size"].integer(1, kMaxVocabulary);
    add_head(vocabulary);
    if (options_.quantize && !quantized_any_) {
      fail("cannot quantise to ", name_of(*options_.quantize), ": every projection is already quantised");
    }
    // Each architecture has its own default, and saved configs leave it out.
    if (!config_["tie_word_embeddings"].boolean_or(true)) {
      outline.embedding_bytes = stored_bytes(WeightFormat::kBFloat16, vocabulary * hidden_);
    }
    outline.parts = std::move(parts_);
  }

 private:
  // Without this, these would be outlined as stacks of dense layers.
  void refuse_unknown_layouts() const {
    for (const auto& [key, value] : config_.members()) {
      if (key == "hybrid_override_pattern" && value)
        value.refuse("lays the layers out in a way that is not known");
      const bool counts_experts = key.find("experts") != std::string::npos || key == "moe_intermediate_size";
      if (experts_ == 0 && counts_experts && !value.is_unset()) {
        value.refuse("is set, but num_experts, num_local_experts and n_routed_experts are not");
      }
    }
  }

  [[nodiscard]] bool is_silu() const { return activation_ == "silu" || activation_ == "swish"; }

  void add_layer(int64_t layer) {
    const std::string prefix = concat(naming_.layers, layer, ".");
    const AttentionOutline attention = outline_attention(config_, hidden_, layer);
    for (const auto& [name, rows, columns] : attention.projections) {
      add_projection(name, concat(prefix, attention.module, ".", name), rows, columns);
    }
    const std::string mlp = concat(prefix, naming_.mlp, ".");
    if (has_experts(layer)) return add_experts(mlp);
    const Json width = config_.either("intermediate_size_mlp", "intermediate_size");
    add_mlp("gate_up", "down", mlp, width.integer(1, kMaxWidth));
  }

  [[nodiscard]] bool has_experts(int64_t layer) const {
    const int64_t step =
        config_.either("interleave_moe_layer_step", "decoder_sparse_step").integer_or(1, 1, kMaxLayers);
    const auto is_this = [&](const Json& index) { return index.integer(0, kMaxLayers) == layer; };
    return experts_ > 0 && layer >= config_["first_k_dense_replace"].integer_or(0, 0, kMaxLayers) &&
           (layer + 1) % step == 0 && std::ranges::none_of(config_["mlp_only_layers"].elements(), is_this);
  }

  void add_experts(const std::string& mlp) {
    const int64_t width = config_.either("moe_intermediate_size", "intermediate_size").integer(1, kMaxWidth);
    const int64_t hidden = config_["routed_expert_hidden_size"].integer_or(hidden_, 1, kMaxHidden);
    const int64_t top_k = config_.either("num_experts_per_tok", "num_experts_per_token").integer(1, experts_);
    add_linear("router", {WeightFormat::kBFloat16, 1, experts_, hidden_});
    const MoeOp op{{expert_format(mlp + "experts.0.gate_proj"), experts_, 2 * width, hidden, true},
                   {expert_format(mlp + "experts.0.down_proj"), experts_, hidden, width},
                   static_cast<int>(top_k)};
    const bool calibrated = is_calibrated(mlp + "experts.0.gate_proj", op.gate_up.format) &&
                            is_calibrated(mlp + "experts.0.up_proj", op.gate_up.format) &&
                            is_calibrated(mlp + "experts.0.down_proj", op.down.format);
    parts_.push_back({"experts", op, obstacle({op.gate_up, op.down}), is_silu(), calibrated});
    if (const int64_t shared = shared_width(width); shared > 0) {
      add_mlp("shared_gate_up", "shared_down", concat(mlp, naming_.shared, "."), shared);
    }
  }

  [[nodiscard]] int64_t shared_width(int64_t expert_width) const {
    const int64_t count = config_.either("n_shared_experts", "num_shared_experts")
                              .integer_or(naming_.model_type == "llama4_text" ? 1 : 0, 0, kMaxExperts);
    return config_.either("shared_expert_intermediate_size", "shared_intermediate_size")
        .integer_or(count * expert_width, 0, kMaxWidth);
  }

  void add_mlp(std::string_view gate_up, std::string_view down, const std::string& module, int64_t width) {
    add_projection(gate_up, module + "gate_proj", 2 * width, hidden_, true);
    add_projection(down, module + "down_proj", hidden_, width);
  }

  void add_head(int64_t vocabulary) {
    const std::optional<WeightFormat> stored =
        has_fp4_experts() ? std::nullopt : scheme_.format_of(naming_.head);
    if (stored && options_.quantize_head && stored != options_.quantize_head) {
      fail("cannot quantise the output head to ", name_of(*options_.quantize_head), ": it is already ",
           name_of(*stored));
    }
    const WeightFormat format = stored.value_or(options_.quantize_head.value_or(WeightFormat::kBFloat16));
    add_linear("head", {format, 1, vocabulary, hidden_}, is_calibrated(naming_.head, format));
  }

  void add_projection(std::string_view role, const std::string& module, int64_t rows, int64_t columns,
                      bool gated = false) {
    const WeightFormat format = format_of(module);
    add_linear(role, {format, 1, rows, columns, gated}, has_fp4_experts() || is_calibrated(module, format));
  }

  void add_linear(std::string_view role, const WeightShape& shape, bool calibrated = false) {
    parts_.push_back({role, LinearOp{shape}, obstacle({shape}), is_silu(), calibrated});
  }

  bool is_calibrated(std::string_view module, WeightFormat format) {
    return scheme_.quantizes_input_of(module) && scheme_.format_of(module) == format;
  }

  [[nodiscard]] std::string obstacle(std::initializer_list<WeightShape> shapes) const {
    for (const WeightShape& shape : shapes) {
      if (shape.gated && !is_silu()) {
        return concat("no kernel has the activation '", printable(activation_), "'");
      }
      if (shape.columns % block_size(shape.format) != 0) {
        return concat(name_of(shape.format), " needs a multiple of ", block_size(shape.format),
                      " input columns, not ", shape.columns);
      }
    }
    return {};
  }

  // DeepSeek-V4's checkpoints have FP4 experts, a plain head and FP8 for the rest. Their schemes tell only a
  // part of that: one calls everything FP8, and another calls plain whatever it did not convert.
  [[nodiscard]] bool has_fp4_experts() const { return config_["expert_dtype"].text_or("") == "fp4"; }

  WeightFormat expert_format(const std::string& module) {
    if (!has_fp4_experts()) return format_of(module);
    const bool converted = scheme_.format_of(module) == WeightFormat::kNvfp4;
    return as_loaded(converted ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4);
  }

  WeightFormat format_of(const std::string& module) {
    return as_loaded(has_fp4_experts() ? WeightFormat::kFp8 : scheme_.format_of(module));
  }

  WeightFormat as_loaded(std::optional<WeightFormat> stored) {
    const WeightFormat format = stored.value_or(options_.quantize.value_or(WeightFormat::kBFloat16));
    quantized_any_ |= format == options_.quantize;
    return format;
  }

  Json config_;
  QuantizationScheme scheme_;
  ModelOptions options_;
  Naming naming_;
  std::string activation_;
  int64_t hidden_;
  int64_t experts_;
  bool quantized_any_ = false;
  std::vector<OutlinePart> parts_;
};

}  // namespace

std::optional<Outline> open_outline(const std::string& location, const ModelOptions& options) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(location, ignored)) return std::nullopt;
  ConfigFiles files = ConfigFiles::read(location);
  const std::optional<std::string> architecture = unknown_architecture(files.model);
  if (!architecture) return std::nullopt;

  Outline outline{printable(*architecture)};
  const Json text = files.model["text_config"] ? files.model["text_config"] : files.model;
  if (text["quantization_config"]) files.model = text;
  try {
    Outliner(text, QuantizationScheme(files), options).fill(outline);
  } catch (const Error& error) {
    fail("the engine cannot run ", outline.architecture,
         ", and its layers cannot be planned: ", error.what());
  }
  return outline;
}

}  // namespace nybble
