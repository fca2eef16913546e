#pragma once

#include "nybble/models/blueprint.h"
#include "nybble/models/weight_source.h"

namespace nybble {

// Gathers every weight that the blueprint calls for, and settles the format that each has on the device.
Model assemble(const Blueprint& blueprint, WeightSource& source, const ModelOptions& options);

}  // namespace nybble
