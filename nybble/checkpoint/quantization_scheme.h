#pragma once

#include <optional>
#include <string_view>

#include "nybble/checkpoint/config_files.h"
#include "nybble/checkpoint/module_rules.h"

namespace nybble {

// What the config files say is quantised. It decides the formats of generated weights; stored tensors speak
// for themselves and are only compared with it.
class QuantizationScheme {
 public:
  // Refuses, by name, every scheme but those of docs/checkpoints.md.
  explicit QuantizationScheme(const ConfigFiles& files);

  // The quantised format of a linear module, or nothing if it is plain.
  std::optional<WeightFormat> format_of(std::string_view module);

  // Whether a quantised module's input is meant to be quantised too, and not only its weights.
  bool quantizes_input_of(std::string_view module);

  [[nodiscard]] bool asks_for_fp8_kv_cache() const { return fp8_kv_cache_; }
  // Whether weight_block_size gives FP8 weights a scale for each block.
  [[nodiscard]] bool declares_fp8_blocks() const { return fp8_blocks_; }

 private:
  void read_method(const Json& config);
  void read_fp8(const Json& config);
  void read_deepseek_v4(const ConfigFiles& files, const Json& config);
  void read_modelopt(const Json& config);
  void read_modelopt_layers(const Json& settings);
  void read_compressed_tensors(const Json& config);
  void exclude(const Json& patterns);

  ModuleRules excluded_;
  ModuleRules targeted_;
  std::optional<WeightFormat> every_linear_;  // for modules that neither list matches
  ModuleRules inputs_;                        // bf16 for a targeted module whose input stays as it is
  WeightFormat every_input_ = WeightFormat::kBFloat16;
  bool fp8_kv_cache_ = false;
  bool fp8_blocks_ = false;
};

}  // namespace nybble
