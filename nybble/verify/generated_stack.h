#pragma once

#include "nybble/layers/weight_stack.h"

namespace nybble {

// Weights that keep activations near unit size, and are the same on every device.
WeightStack generated_stack(const WeightShape& shape, bool bias, uint64_t seed);

}  // namespace nybble
