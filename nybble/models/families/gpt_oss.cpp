#include "nybble/models/families/families.h"

namespace nybble {

Blueprint read_gpt_oss(const Json& config) {
  constexpr std::string_view kYarn =
      R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})";
  Blueprint blueprint = read_blueprint(config, {.head_dimension = 64,
                                                .norm_epsilon = 1e-5,
                                                .max_positions = 131072,
                                                .attention_biases = true,
                                                .rope_base = 150'000,
                                                .rope_scaling = kYarn});
  blueprint.sinks = true;
  if (config["sliding_window"].is_null() && !config["layer_types"]) {
    config["sliding_window"].refuse("is null, but every other layer of this architecture needs a window");
  }
  const auto slides = [](int64_t layer) { return layer % 2 == 0; };
  assign_windows(config, read_window(config, 128), slides, blueprint);

  read_experts(config, "intermediate_size", blueprint);
  ExpertBlueprint& experts = blueprint.experts;
  experts.router = "mlp.router";
  experts.biases = true;
  experts.interleaved = true;
  experts.settings.activation =
      GatedActivation::gpt_oss(static_cast<float>(config["swiglu_limit"].number_or(7, 1e-3, 1e30)));
  return blueprint;
}

}  // namespace nybble
