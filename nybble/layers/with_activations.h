// The same operation on weights packed for other activations.
#pragma once

#include "nybble/ops/linear.h"
#include "nybble/ops/moe.h"

namespace nybble {

inline LinearOp with_activations(LinearOp op, Activations activations) {
  op.weight.activations = activations;
  return op;
}

inline MoeOp with_activations(MoeOp op, Activations activations) {
  op.gate_up.activations = op.down.activations = activations;
  return op;
}

}  // namespace nybble
