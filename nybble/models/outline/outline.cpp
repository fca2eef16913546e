#include "nybble/models/outline/outline.h"

#include <algorithm>
#include <filesystem>

#include "nybble/checkpoint/quantization_scheme.h"
#include "nybble/checkpoint/text.h"
#include "nybble/models/families/families.h"
#include "nybble/models/outline/model_types.h"

namespace nybble {
namespace {

// What a checkpoint holds for one module.
struct Stored {
  std::optional<WeightFormat> format = {};  // nothing if it is plain
  bool calibrated = false;
};

// Gate and up share a product. If they are stored differently, the smaller keeps the weights' size a lower
// bound.
Stored smaller(const Stored& gate, const Stored& up) {
  const auto size = [](const Stored& stored) {
    return stored_bytes(stored.format.value_or(WeightFormat::kBFloat16), 1024);
  };
  return {(size(up) < size(gate) ? up : gate).format, gate.calibrated && up.calibrated};
}

class Outliner {
 public:
  Outliner(const LanguageModel& model, QuantizationScheme scheme, const ModelOptions& options)
      : type_(*model.type),
        config_(model.config, Json::parse(type_.defaults, concat("the defaults of ", type_.name))),
        scheme_(std::move(scheme)),
        unnamed_format_(scheme_.format_of("unnamed")),
        options_(options),
        activation_(config_["hidden_act"].text_or("silu")),
        hidden_(config_.hidden()),
        layer_prefixes_{type_.modules.layers} {
    if (model.may_be_wrapped) {
      layer_prefixes_.insert(layer_prefixes_.end(),
                             {"model.language_model.layers.", "language_model.model.layers."});
    }
  }

  void fill(bool tied, Outline& outline) {
    std::vector<FeedForwardOutline> layers(config_["num_hidden_layers"].integer(1, kMaxLayers));
    for (int64_t layer = 0; layer < std::ssize(layers); ++layer)
      layers[layer] = type_.feed_forward(config_, layer);
    const bool has_experts =
        std::ranges::any_of(layers, [](const FeedForwardOutline& layer) { return layer.experts > 0; });
    if (const int64_t inputs = drafter_inputs(); inputs > 0) {
      add_projection("fc", stored_as(top_prefixes_, "fc"), options_.quantize, hidden_, inputs);
    }
    for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
      add_attention(layer, options_.attention_format(has_experts));
      if (layers[layer].experts > 0) {
        add_experts(concat(layer, ".", type_.modules.moe, "."), layers[layer]);
      } else {
        add_mlp("gate_up", "down", concat(layer, ".", type_.modules.mlp, "."), layers[layer].width);
      }
    }
    if (options_.quantize && !quantized_any_) {
      fail("cannot quantise to ", name_of(*options_.quantize), ": every projection is already quantised");
    }
    const int64_t vocabulary = config_["vocab_size"].integer(1, kMaxVocabulary);
    if (type_.drafting == Drafting::kNone) {
      add_head(vocabulary, tied);
      if (!tied || options_.quantize_head)
        outline.embedding_bytes = stored_bytes(WeightFormat::kBFloat16, vocabulary * hidden_);
    } else if (config_["draft_vocab_size"]) {  // otherwise it may use its target's head, as it does the
                                               // embedding
      add_head(config_["draft_vocab_size"].integer(1, vocabulary), false);
    } else {
      require(!options_.quantize_head, "cannot quantise the output head: this drafter has none of its own");
    }
    outline.parts = std::move(parts_);
  }

 private:
  // The width of the target's states that a drafter reads, side by side.
  [[nodiscard]] int64_t drafter_inputs() const {
    if (type_.drafting == Drafting::kNone) return 0;
    const int64_t width = config_["target_hidden_size"].integer_or(hidden_, 1, kMaxHidden);
    const auto count = [](const Json& layers) {
      if (layers.is_unset()) layers.refuse("must list layers, but is ", layers.show());
      return std::ssize(layers.elements());
    };
    if (type_.drafting == Drafting::kDFlash)
      return width * count(config_["dflash_config"]["target_layer_ids"]);
    const Json eagle = config_["eagle_config"];
    if (!eagle["use_aux_hidden_state"].boolean_or(true)) return 0;
    const Json layers = eagle["eagle_aux_hidden_state_layer_ids"];
    return width * (layers.is_unset() ? 3 : count(layers));
  }

  void add_attention(int64_t layer, std::optional<WeightFormat> requested) {
    const AttentionOutline attention = type_.attention(config_, layer);
    for (const Projection& projection : attention.projections) {
      const Stored stored = stored_in_layers(concat(layer, ".self_attn.", projection.name));
      if (stored.format && options_.quantize_attention && stored.format != options_.quantize_attention) {
        fail("cannot give attention the format ", name_of(*options_.quantize_attention), ": ",
             projection.name, " is already ", name_of(*stored.format));
      }
      add_projection(projection.name, stored, requested, projection.rows, projection.columns);
    }
  }

  void add_experts(const std::string& module, const FeedForwardOutline& layer) {
    add_plain("router", layer.experts, hidden_);
    // Kimi-K3 leaves these two plain without saying so.
    if (layer.latent > 0) add_plain("latent_down", layer.latent, hidden_);
    const int64_t inputs = layer.latent > 0 ? layer.latent : hidden_;
    const auto& [gate_name, up_name, down_name] = type_.modules.expert;
    const Stored gate_up = smaller(stored_expert(module, gate_name), stored_expert(module, up_name));
    const Stored down = stored_expert(module, down_name);
    const MoeOp op{{as_loaded(gate_up, options_.quantize), layer.experts, 2 * layer.width, inputs, true},
                   {as_loaded(down, options_.quantize), layer.experts, inputs, layer.width},
                   static_cast<int>(layer.top_k)};
    parts_.push_back({"experts", op, obstacle({op.gate_up, op.down}), gate_up.calibrated && down.calibrated});
    if (layer.latent > 0) add_plain("latent_up", hidden_, layer.latent);
    if (layer.shared_width > 0) {
      add_mlp("shared_gate_up", "shared_down", concat(module, type_.modules.shared, "."), layer.shared_width);
    }
  }

  void add_mlp(std::string_view gate_up, std::string_view down, const std::string& module, int64_t width) {
    add_projection(gate_up,
                   smaller(stored_in_layers(module + "gate_proj"), stored_in_layers(module + "up_proj")),
                   options_.quantize, 2 * width, hidden_, true);
    add_projection(down, stored_in_layers(module + "down_proj"), options_.quantize, hidden_, width);
  }

  void add_head(int64_t vocabulary, bool tied) {
    const Stored stored = tied ? Stored{} : stored_as(top_prefixes_, "lm_head");
    if (stored.format && options_.quantize_head && stored.format != options_.quantize_head) {
      fail("cannot quantise the output head to ", name_of(*options_.quantize_head), ": it is already ",
           name_of(*stored.format));
    }
    const WeightFormat format =
        stored.format.value_or(options_.quantize_head.value_or(WeightFormat::kBFloat16));
    add_linear("head", {format, 1, vocabulary, hidden_}, stored.calibrated);
  }

  void add_projection(std::string_view role, const Stored& stored, std::optional<WeightFormat> requested,
                      int64_t rows, int64_t columns, bool gated = false) {
    add_linear(role, {as_loaded(stored, requested), 1, rows, columns, gated}, stored.calibrated);
  }

  void add_plain(std::string_view role, int64_t rows, int64_t columns) {
    add_linear(role, {WeightFormat::kBFloat16, 1, rows, columns}, false);
  }

  void add_linear(std::string_view role, const WeightShape& shape, bool calibrated) {
    parts_.push_back({role, LinearOp{shape}, obstacle({shape}), calibrated});
  }

  [[nodiscard]] std::string obstacle(std::initializer_list<WeightShape> shapes) const {
    for (const WeightShape& shape : shapes) {
      if (shape.gated && activation_ != "silu" && activation_ != "swish") {
        return concat("no kernel has the activation '", printable(activation_), "'");
      }
      if (shape.columns % block_size(shape.format) != 0) {
        return concat(name_of(shape.format), " needs a multiple of ", block_size(shape.format),
                      " input columns, not ", shape.columns);
      }
    }
    return {};
  }

  // `module` starts with its layer's number.
  Stored stored_in_layers(const std::string& module) { return stored_as(layer_prefixes_, module); }

  Stored stored_expert(const std::string& module, std::string_view matrix) {
    return stored_in_layers(concat(module, "experts.0.", matrix));
  }

  // A scheme has the names that the tool which wrote it saw. The prefix under which it treats a module
  // specially is the one that it uses, so the others are dropped. A match with the first proves nothing: the
  // rule may take any prefix.
  Stored stored_as(std::vector<std::string_view>& prefixes, std::string_view module) {
    std::optional<WeightFormat> format;
    const auto special = std::ranges::find_if(prefixes, [&](std::string_view prefix) {
      format = scheme_.format_of(concat(prefix, module));
      return format != unnamed_format_;
    });
    if (special != prefixes.begin() && special != prefixes.end()) prefixes = {*special};
    return {format, format && scheme_.quantizes_input_of(concat(prefixes.front(), module))};
  }

  WeightFormat as_loaded(const Stored& stored, std::optional<WeightFormat> requested) {
    const WeightFormat format = stored.format.value_or(requested.value_or(WeightFormat::kBFloat16));
    quantized_any_ |= format == options_.quantize || (!stored.format && is_quantized(format));
    return format;
  }

  const ModelType& type_;
  OutlineSettings config_;
  QuantizationScheme scheme_;
  std::optional<WeightFormat> unnamed_format_;  // of a module that none of the scheme's rules names
  ModelOptions options_;
  std::string activation_;
  int64_t hidden_;
  std::vector<std::string_view> layer_prefixes_;
  std::vector<std::string_view> top_prefixes_ = {"", "language_model."};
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
  require(!options.num_hidden_layers, "num_hidden_layers is for the engine, which cannot run ",
          outline.architecture);
  require(options.tensor_parallel_size.value_or(1) == 1,
          "tensor_parallel_size is for the engine, which cannot run ", outline.architecture);
  try {
    const LanguageModel model = find_language_model(files.model);
    const bool tied = files.model["tie_word_embeddings"].boolean_or(false) ||
                      model.config["tie_word_embeddings"].boolean_or(false);
    if (model.config["quantization_config"]) files.model = model.config;
    Outliner(model, QuantizationScheme(files), options).fill(tied, outline);
  } catch (const Error& error) {
    fail("the engine cannot run ", outline.architecture,
         ", and its layers cannot be planned: ", error.what());
  }
  return outline;
}

}  // namespace nybble
