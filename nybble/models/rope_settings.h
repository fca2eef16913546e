#pragma once

#include "nybble/models/blueprint.h"

namespace nybble {

// Sets the model's RoPE frequencies and magnitude from `rope_scaling` or `rope_parameters`: plain, linear,
// llama3 or YaRN. The model's heads and max_positions must be set; YaRN may lengthen the latter.
void read_rope(const Json& config, const FamilyDefaults& defaults, Model& model);

}  // namespace nybble
