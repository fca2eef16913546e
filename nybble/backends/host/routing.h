#pragma once

#include <cstdint>

#include "nybble/ops/moe.h"

namespace nybble::host {

struct ExpertChoice {
  int32_t expert = 0;
  float weight = 0;
};

// From one token's logits [experts], writes its choices [top_k], best first. They are distinct experts
// whatever the logits hold.
void route_token(const MoeOp& op, const float* logits, ExpertChoice* choices);

}  // namespace nybble::host
