#include <algorithm>

#include "nybble/models/families/families.h"

namespace nybble {

Blueprint read_qwen3_moe(const Json& config) {
  Blueprint blueprint = read_blueprint(config, {.max_positions = 32768});
  blueprint.head_norms = true;
  read_experts(config, "moe_intermediate_size", blueprint);
  blueprint.experts.router = "mlp.gate";
  blueprint.experts.settings.renormalize = config["norm_topk_prob"].boolean_or(false);

  std::vector<LayerBlueprint>& layers = blueprint.layers;
  const int64_t step = config["decoder_sparse_step"].integer_or(1, 1, kMaxLayers);
  for (int64_t index = 0; index < std::ssize(layers); ++index)
    layers[index].has_experts = (index + 1) % step == 0;
  for (const Json& dense : config["mlp_only_layers"].elements()) {
    const int64_t index = dense.integer(0, kMaxLayers);
    if (index < std::ssize(layers)) layers[index].has_experts = false;
  }
  if (!std::all_of(layers.begin(), layers.end(), std::mem_fn(&LayerBlueprint::has_experts))) {
    blueprint.mlp_width = config["intermediate_size"].integer(1, kMaxWidth);
  }

  // Unlike Qwen3, transformers gives the window to every layer, whatever max_window_layers says.
  const int window = config["use_sliding_window"].boolean_or(false) ? read_window(config, 4096) : 0;
  const auto slides = [](int64_t) { return true; };
  assign_windows(config, window, slides, blueprint);
  return blueprint;
}

}  // namespace nybble
