#include "nybble/checkpoint/quantization_scheme.h"

#include <algorithm>
#include <array>

#include "nybble/formats/fp8_weights.h"

namespace nybble {
namespace {

void require_block_size(const Json& group_size, WeightFormat format) {
  if (group_size.integer_or(block_size(format), 0, 1 << 20) != block_size(format)) {
    group_size.refuse_unsupported(concat(name_of(format), " in groups of ", block_size(format)));
  }
}

// Blocks of another size can give a grid of the same shape, so the tensors alone cannot tell.
void require_fp8_blocks(const Json& sizes) {
  if (!sizes) return;
  const std::vector<Json> sides = sizes.elements();
  const auto is_supported = [](const Json& side) { return side.integer(-1, 1 << 20) == kFp8WeightBlock; };
  if (sides.size() != 2 || !std::ranges::all_of(sides, is_supported)) sizes.refuse_unsupported("[128, 128]");
}

WeightFormat modelopt_format(const Json& config) {
  for (const std::string_view key : {"pre_quant_scale", "has_zero_point"}) {
    if (!config[key].is_unset()) config[key].refuse_unsupported();
  }
  const std::string algorithm = config["quant_algo"].text();
  if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN" || algorithm == "FP8_PB_WO") {
    return WeightFormat::kFp8;
  }
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4") {
    config["quant_algo"].refuse_unsupported(
        "ModelOpt's NVFP4, W4A16_NVFP4, FP8, FP8_PER_CHANNEL_PER_TOKEN and FP8_PB_WO");
  }
  require_block_size(config["group_size"], WeightFormat::kNvfp4);
  return WeightFormat::kNvfp4;
}

WeightFormat modelopt_input_format(const Json& config) {
  const std::string algorithm = config["quant_algo"].text();
  const bool weights_alone = algorithm == "W4A16_NVFP4" || algorithm == "FP8_PB_WO";
  return weights_alone ? WeightFormat::kBFloat16 : modelopt_format(config);
}

// Inputs of another kind than the weights' tensor cores take, such as int8, stay as they are.
WeightFormat compressed_input_format(const Json& group, WeightFormat weights) {
  const Json inputs = group["input_activations"];
  if (!inputs || inputs["type"].text_or("float") != "float") return WeightFormat::kBFloat16;
  const int64_t most_bits = weights == WeightFormat::kNvfp4 ? 4 : 8;
  return inputs["num_bits"].integer_or(most_bits, 1, 64) <= most_bits ? weights : WeightFormat::kBFloat16;
}

void require_compressed_fp8(const Json& weights) {
  const std::string strategy = weights["strategy"].text_or("tensor");
  if (strategy != "tensor" && strategy != "channel" && strategy != "block") {
    weights["strategy"].refuse_unsupported("FP8 by tensor, channel or block");
  }
  require_fp8_blocks(weights["block_structure"]);
}

// A group's label can lie, so only its format and its description of the weights count.
WeightFormat compressed_format(const Json& config, const Json& group) {
  const Json weights = group["weights"];
  const Json declared = group["format"] ? group["format"] : config["format"];
  const std::string name = declared.text();
  const bool undecided = name == "mixed-precision";
  const bool unpacked = name == "float-quantized" || name == "naive-quantized";
  if (!undecided && !unpacked && name != "nvfp4-pack-quantized" && name != "mxfp4-pack-quantized") {
    declared.refuse_unsupported("nvfp4-pack-quantized, mxfp4-pack-quantized and float-quantized");
  }
  const int64_t bits = weights["num_bits"].integer_or(unpacked ? 8 : 4, 1, 64);
  const bool fp8 = undecided ? bits == 8 : unpacked;
  if (bits != (fp8 ? 8 : 4)) weights["num_bits"].refuse_unsupported("packed 4-bit and unpacked 8-bit floats");
  if (weights["type"].text_or("float") != "float") weights["type"].refuse_unsupported("floats");
  if (!weights["symmetric"].boolean_or(true)) weights["symmetric"].refuse_unsupported();
  if (fp8) {
    require_compressed_fp8(weights);
    return WeightFormat::kFp8;
  }
  const bool nvfp4 = undecided ? weights["strategy"].text() == "tensor_group" : name.starts_with("nvfp4");
  const WeightFormat format = nvfp4 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4;
  require_block_size(weights["group_size"], format);
  return format;
}

// ModelOpt names an algorithm, or describes the type as compressed-tensors does, or puts the name there.
bool describes_fp8_kv_cache(const Json& config) {
  if (config["kv_cache_quant_algo"].text_or("") == "FP8") return true;
  const Json scheme = config["kv_cache_scheme"];
  if (scheme.is_text()) return scheme.text() == "FP8";
  return scheme["type"].text_or("") == "float" && scheme["num_bits"].integer_or(8, 1, 64) == 8;
}

}  // namespace

QuantizationScheme::QuantizationScheme(const ConfigFiles& files) {
  Json config = files.model.either("quantization_config", "compression_config");
  if (config.is_unset()) config = language_model_of(files.model)["quantization_config"];
  if (files.model["model_type"].text_or("") == "deepseek_v4" && !config.is_unset() &&
      config["quant_method"].text_or("") == "fp8") {
    read_deepseek_v4(files, config);
    return;
  }
  // Either ModelOpt file can be the only one with a given fact, so their rules add up.
  if (files.modelopt) read_modelopt(files.modelopt);
  if (config.is_unset()) return;
  fp8_kv_cache_ |= describes_fp8_kv_cache(config);
  if (files.modelopt && !config["quant_method"]) {
    read_modelopt(config);
  } else {
    read_method(config);
  }
}

std::optional<WeightFormat> QuantizationScheme::format_of(std::string_view module) {
  if (excluded_.find(module)) return std::nullopt;
  const std::optional<WeightFormat> targeted = targeted_.find(module);
  return targeted ? targeted : every_linear_;
}

bool QuantizationScheme::quantizes_input_of(std::string_view module) {
  return is_quantized(inputs_.find(module).value_or(every_input_));
}

void QuantizationScheme::read_method(const Json& config) {
  const Json method = config["quant_method"];
  const std::string name = config["quant_algo"] ? method.text_or("modelopt") : method.text();
  if (name == "modelopt" || name == "modelopt_fp4" || name == "modelopt_fp8") {
    read_modelopt(config);
  } else if (name == "compressed-tensors" || name == "nybble-only") {
    // The second is the same dialect, under a name that stops the readers who would misread the model.
    read_compressed_tensors(config);
  } else if (name == "fp8") {
    read_fp8(config);
  } else if (name == "mxfp4") {
    targeted_.add("experts", WeightFormat::kMxfp4, method);
    exclude(config["modules_to_not_convert"]);
  } else {
    method.refuse_unsupported("modelopt, compressed-tensors, mxfp4 and fp8");
  }
}

void QuantizationScheme::read_fp8(const Json& config) {
  constexpr auto kE4m3Names =
      std::to_array<std::string_view>({"e4m3", "e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn"});
  if (std::ranges::count(kE4m3Names, config["fmt"].text_or("e4m3")) == 0)
    config["fmt"].refuse_unsupported("e4m3");
  require_fp8_blocks(config["weight_block_size"]);
  fp8_blocks_ = static_cast<bool>(config["weight_block_size"]);
  exclude(config["modules_to_not_convert"]);
  exclude(config["ignored_layers"]);
  // Published files leave the head plain without saying so.
  excluded_.add("lm_head", WeightFormat::kBFloat16, config);
  every_linear_ = every_input_ = WeightFormat::kFp8;
}

// Its configs say FP8, and leave the experts to other keys. What NVIDIA's version lists as ignored is not
// plain, but still as DeepSeek stored it.
void QuantizationScheme::read_deepseek_v4(const ConfigFiles& files, const Json& config) {
  read_fp8(config);
  excluded_.add("head", WeightFormat::kBFloat16, config);
  read_modelopt_layers(config);
  read_modelopt_layers(files.modelopt["quantization"]);
  const Json experts = files.model["expert_dtype"];
  const std::string type = experts.text_or("fp4");
  if (type != "fp4" && type != "fp8") experts.refuse_unsupported("fp4 and fp8");
  if (type == "fp4") targeted_.add("experts", WeightFormat::kMxfp4, config);
}

void QuantizationScheme::read_modelopt_layers(const Json& settings) {
  for (const auto& [module, layer] : settings["quantized_layers"].members()) {
    targeted_.add(module, modelopt_format(layer), layer);
    inputs_.add(module, modelopt_input_format(layer), layer);
  }
}

void QuantizationScheme::read_modelopt(const Json& config) {
  const Json settings = config["quantization"] ? config["quantization"] : config;
  fp8_kv_cache_ |= describes_fp8_kv_cache(settings);
  exclude(settings["exclude_modules"]);
  exclude(settings["ignore"]);
  read_modelopt_layers(settings);
  // No algorithm means that only the KV cache was calibrated, or that the other file names it.
  if (!settings["quant_algo"] || settings["quant_algo"].text() == "MIXED_PRECISION") return;
  every_linear_ = modelopt_format(settings);
  every_input_ = modelopt_input_format(settings);
}

void QuantizationScheme::read_compressed_tensors(const Json& config) {
  // A transform rotates activations at run time; without it the weights are noise.
  if (!config["transform_config"].is_unset())
    config["transform_config"].refuse("is set; transforms are not supported");
  const Json sparsity = config["sparsity_config"]["format"];
  if (sparsity.text_or("dense") != "dense") sparsity.refuse_unsupported("dense storage");
  exclude(config["ignore"]);
  for (const auto& [label, group] : config["config_groups"].members()) {
    if (!group["weights"]) continue;  // it quantises only activations
    const WeightFormat format = compressed_format(config, group);
    const WeightFormat input = compressed_input_format(group, format);
    for (const Json& target : group["targets"].one_or_several()) {
      if (target.text() == "Linear") {
        every_linear_ = format;
        every_input_ = input;
      } else {
        targeted_.add(target.text(), format, target);
        inputs_.add(target.text(), input, target);
      }
    }
  }
}

void QuantizationScheme::exclude(const Json& patterns) {
  for (const Json& pattern : patterns.one_or_several()) {
    excluded_.add(pattern.text(), WeightFormat::kBFloat16, pattern);
  }
}

}  // namespace nybble
