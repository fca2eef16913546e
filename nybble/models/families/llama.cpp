#include "nybble/models/families/families.h"

namespace nybble {

Blueprint read_llama(const Json& config) {
  Blueprint blueprint = read_blueprint(config, {});
  blueprint.mlp_width = config["intermediate_size"].integer(1, kMaxWidth);
  blueprint.mlp_biases = config["mlp_bias"].boolean_or(false);
  refuse_windows(config, blueprint);
  return blueprint;
}

}  // namespace nybble
