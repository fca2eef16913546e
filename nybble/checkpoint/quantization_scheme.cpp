#include "nybble/checkpoint/quantization_scheme.h"

namespace nybble {
namespace {

void require_block_size(const Json& group_size, WeightFormat format) {
  if (group_size.integer_or(block_size(format), 0, 1 << 20) != block_size(format)) {
    group_size.refuse_unsupported(concat(name_of(format), " in groups of ", block_size(format)));
  }
}

void require_modelopt_nvfp4(const Json& config) {
  const Json algorithm = config["quant_algo"];
  if (algorithm.text() != "NVFP4" && algorithm.text() != "W4A16_NVFP4") {
    algorithm.refuse_unsupported("ModelOpt's NVFP4 and W4A16_NVFP4");
  }
  require_block_size(config["group_size"], WeightFormat::kNvfp4);
  for (const std::string_view key : {"pre_quant_scale", "has_zero_point"}) {
    if (!config[key].is_unset()) config[key].refuse_unsupported();
  }
}

// A group's label can lie, so only its format and its description of the weights count.
WeightFormat compressed_format(const Json& config, const Json& group) {
  const Json weights = group["weights"];
  const Json declared = group["format"] ? group["format"] : config["format"];
  const std::string name = declared.text();
  const bool undecided = name == "mixed-precision";
  if (!undecided && name != "nvfp4-pack-quantized" && name != "mxfp4-pack-quantized") {
    declared.refuse(
        "is ", declared.show(), name == "float-quantized" ? " (FP8)" : "",
        ", which is not supported; nybble supports nvfp4-pack-quantized and mxfp4-pack-quantized");
  }
  if (weights["num_bits"].integer_or(4, 1, 64) != 4) weights["num_bits"].refuse_unsupported("4-bit floats");
  if (weights["type"].text_or("float") != "float") weights["type"].refuse_unsupported("4-bit floats");
  if (!weights["symmetric"].boolean_or(true)) weights["symmetric"].refuse_unsupported();
  const bool nvfp4 = undecided ? weights["strategy"].text() == "tensor_group" : name.starts_with("nvfp4");
  const WeightFormat format = nvfp4 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4;
  require_block_size(weights["group_size"], format);
  return format;
}

}  // namespace

QuantizationScheme::QuantizationScheme(const ConfigFiles& files) {
  // Either ModelOpt file can be the only one with a given fact, so their rules add up.
  if (files.modelopt) read_modelopt(files.modelopt);
  const Json config = files.model.either("quantization_config", "compression_config");
  if (config.is_unset()) return;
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

void QuantizationScheme::read_method(const Json& config) {
  const Json method = config["quant_method"];
  const std::string name = config["quant_algo"] ? method.text_or("modelopt") : method.text();
  if (name == "modelopt" || name == "modelopt_fp4") {
    read_modelopt(config);
  } else if (name == "compressed-tensors") {
    read_compressed_tensors(config);
  } else if (name == "mxfp4") {
    targeted_.add("experts", WeightFormat::kMxfp4, method);
    exclude(config["modules_to_not_convert"]);
  } else {
    method.refuse_unsupported("modelopt (NVFP4), compressed-tensors (NVFP4, MXFP4) and mxfp4");
  }
}

void QuantizationScheme::read_modelopt(const Json& config) {
  const Json settings = config["quantization"] ? config["quantization"] : config;
  exclude(settings["exclude_modules"]);
  exclude(settings["ignore"]);
  for (const auto& [module, layer] : settings["quantized_layers"].members()) {
    require_modelopt_nvfp4(layer);
    targeted_.add(module, WeightFormat::kNvfp4, layer);
  }
  // No algorithm means that only the KV cache was calibrated, or that the other file names it.
  if (!settings["quant_algo"] || settings["quant_algo"].text() == "MIXED_PRECISION") return;
  require_modelopt_nvfp4(settings);
  every_linear_ = WeightFormat::kNvfp4;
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
    for (const Json& target : group["targets"].one_or_several()) {
      if (target.text() == "Linear") {
        every_linear_ = format;
      } else {
        targeted_.add(target.text(), format, target);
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
