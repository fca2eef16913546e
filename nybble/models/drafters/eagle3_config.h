// An EAGLE-3 head's config.json, as EAGLE and SpecForge, ModelOpt or speculators write it.
#pragma once

#include "nybble/models/blocks/settings.h"

namespace nybble {

struct Eagle3Settings {
  DecoderSettings decoder;
  MlpSettings mlp;
  std::optional<int64_t> draft_vocabulary;
  // The head reads the model's residual after each of these numbers of layers, or with none its final,
  // normed state.
  std::vector<int64_t> boundaries;
  // Where the config is silent on these two, the tensors decide.
  std::optional<bool> norm_before_fc;  // one over all those states
  std::optional<bool> fc_norm;         // one for each
  bool fc_bias = false;
  bool norm_before_residual = false;
  bool norm_output = false;
};

// Refuses the config of anything but an EAGLE-3 head that fits `target`.
Eagle3Settings read_eagle3(const Json& config, const DecoderSettings& target,
                           std::vector<std::string>& warnings);

// For generated weights: a config for `target` with the proportions of the published heads.
Json typical_eagle3_config(const DecoderSettings& target, bool has_experts);

}  // namespace nybble
