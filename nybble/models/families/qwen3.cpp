#include "nybble/models/families/families.h"

namespace nybble {

Blueprint read_qwen3(const Json& config) {
  Blueprint blueprint = read_blueprint(config, {.head_dimension = 128, .max_positions = 32768});
  blueprint.head_norms = true;
  blueprint.mlp_width = config["intermediate_size"].integer(1, kMaxWidth);

  const int window = config["use_sliding_window"].boolean_or(false) ? read_window(config, 4096) : 0;
  const int64_t full_layers = config["max_window_layers"].integer_or(28, 0, kMaxLayers);
  const auto slides = [&](int64_t layer) { return layer >= full_layers; };
  assign_windows(config, window, slides, blueprint);
  return blueprint;
}

}  // namespace nybble
