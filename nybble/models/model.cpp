#include "nybble/models/model.h"

#include <algorithm>
#include <filesystem>
#include <limits>

#include "nybble/checkpoint/mapped_file.h"
#include "nybble/core/comma_separated.h"
#include "nybble/models/built_in.h"
#include "nybble/models/drafters/drafters.h"
#include "nybble/models/families/families.h"
#include "nybble/models/quantize_weights.h"

namespace nybble {
namespace {

ConfigFiles read_configs(const std::string& location, bool generate_weights) {
  std::error_code ignored;
  if (std::filesystem::is_directory(location, ignored)) return ConfigFiles::read(location);
  if (std::optional<ConfigFiles> files = built_in_config(location)) {
    require(generate_weights, location,
            " is a built-in config with no weights; generate them with --load-format dummy");
    return *std::move(files);
  }
  require(!location.ends_with(".gguf"), location,
          " is a GGUF file, which nybble does not read; use the model's safetensors release");
  require(!is_listed(location), location, " is not a folder; give the folder that holds config.json");
  fail("there is no folder '", location, "'",
       generate_weights ? ", and the built-in configs are " + comma_separated(built_in_models()) : "");
}

void read_end_tokens(const ConfigFiles& files, Model& model) {
  constexpr size_t kMaxEndTokens = 256;
  using Limits = std::numeric_limits<int32_t>;
  std::vector<int32_t>& tokens = model.end_tokens;
  for (const Json& listed : {files.model["eos_token_id"], files.model["text_config"]["eos_token_id"],
                             files.generation["eos_token_id"]}) {
    const std::vector<Json> entries = listed.one_or_several();
    if (entries.size() > kMaxEndTokens) listed.refuse("lists more than ", kMaxEndTokens, " tokens");
    for (const Json& entry : entries) {
      const auto token = static_cast<int32_t>(entry.integer(Limits::min(), Limits::max()));
      if (token < 0 || token >= model.vocabulary) {
        model.warnings.push_back(concat(entry.where(), " is ", token,
                                        ", which is outside the vocabulary and can never end a reply"));
      } else if (std::find(tokens.begin(), tokens.end(), token) == tokens.end()) {
        tokens.push_back(token);
      }
    }
  }
}

Shard shard_of(const ModelOptions& options) {
  const int64_t ranks = options.tensor_parallel_size.value_or(1);
  require(ranks >= 1 && ranks <= kMostRanks, "tensor_parallel_size must be from 1 to ", kMostRanks, ", not ",
          ranks);
  require(options.rank >= 0 && options.rank < ranks, "there is no rank ", options.rank, " among ", ranks);
  return {options.rank, ranks, options.enable_expert_parallel && ranks > 1};
}

}  // namespace

Model open_model(const std::string& location, const ModelOptions& options) {
  for (const std::optional<WeightFormat>& format : {options.quantize, options.quantize_head}) {
    if (format && !is_quantized(*format))
      fail("weights can be quantised to nvfp4, mxfp4 or fp8, not to ", name_of(*format));
  }
  Model model{.layer_limit = options.num_hidden_layers, .shard = shard_of(options)};
  const ConfigFiles files = read_configs(location, options.generate_weights);
  if (options.drafter) model.drafter_request = {*options.drafter, options.generate_weights};
  std::unique_ptr<WeightSource> source;
  const std::function<WeightSource&()> open_source = [&]() -> WeightSource& {
    if (source) return *source;
    read_end_tokens(files, model);
    QuantizationScheme scheme(files);
    model.asks_for_fp8_kv_cache = scheme.asks_for_fp8_kv_cache();
    const WeightFormat plain_format = files.plain_format();
    source = options.generate_weights ? generated_source(model.layers, std::move(scheme), plain_format)
                                      : stored_source(location, std::move(scheme));
    return *source;
  };
  record_family(files.model, Scope(model, open_source));
  source->finish(model);
  quantize_weights(model, options);
  finish_drafter(model);
  return model;
}

}  // namespace nybble
