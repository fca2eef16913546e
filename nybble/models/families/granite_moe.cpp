#include "nybble/models/families/families.h"

namespace nybble {

Blueprint read_granite_moe(const Json& config) {
  Blueprint blueprint = read_blueprint(config, {});
  refuse_windows(config, blueprint);

  const auto multiplier = [&](std::string_view key) {
    return static_cast<float>(config[key].number_or(1, 1e-6, 1e6));
  };
  blueprint.model.embedding_multiplier = multiplier("embedding_multiplier");
  blueprint.model.residual_multiplier = multiplier("residual_multiplier");
  blueprint.model.attention_scale = multiplier("attention_multiplier");
  blueprint.logit_multiplier = 1 / multiplier("logits_scaling");

  read_experts(config, "intermediate_size", blueprint);
  ExpertBlueprint& experts = blueprint.experts;
  experts.module = "block_sparse_moe.experts";
  experts.router = "block_sparse_moe.router";
  experts.older_gate_up = "block_sparse_moe.input_linear.weight";
  experts.older_down = "block_sparse_moe.output_linear.weight";
  experts.older_router = "block_sparse_moe.router.layer";
  return blueprint;
}

}  // namespace nybble
