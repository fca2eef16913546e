#pragma once

#include <cmath>
#include <limits>

namespace nybble {

// h = a·σ(sharpness·a)·(b + up_offset), where a = min(gate, limit) and b = clamp(up, ±limit).
// The defaults give SiLU(gate)·up.
struct GatedActivation {
  float sharpness = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;

  static GatedActivation gpt_oss(float limit) { return {1.702F, limit, 1}; }

  template <class Real>
  Real operator()(Real gate, Real up) const {
    // Comparisons, because fmin and fmax would turn NaN into the limit.
    if (gate > limit) gate = limit;
    if (up > limit) up = limit;
    if (up < -limit) up = -limit;
    return gate / (1 + std::exp(-sharpness * gate)) * (up + up_offset);
  }

  bool operator==(const GatedActivation&) const = default;
};

}  // namespace nybble
