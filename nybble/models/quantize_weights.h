#pragma once

#include "nybble/models/model.h"

namespace nybble {

// Gives each of the model's own weights the format that it will have on the device. It reads none of them.
// A request that can change nothing is refused, and one that can change only a part adds a warning.
void quantize_weights(Model& model, const ModelOptions& options);

}  // namespace nybble
