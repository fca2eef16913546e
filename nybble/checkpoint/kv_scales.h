#pragma once

#include <string>

#include "nybble/checkpoint/tensor_store.h"

namespace nybble {

// What multiplies the codes of a layer's cached keys (`letter` 'k') or values ('v'), under any exporter's
// name; 1 if the checkpoint has none. `attention` is "model.layers.N.self_attn.". Refuses a scale that is not
// finite and positive.
float take_kv_scale(TensorStore& store, const std::string& attention, char letter, int64_t kv_heads);

}  // namespace nybble
