#pragma once

#include <cmath>
#include <limits>

#include "nybble/core/portable.h"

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
    return apply(gate, up, [](Real value, Real exponent) { return value / (1 + std::exp(exponent)); });
  }

  // For back ends with a faster way to get damped(value, exponent) = value / (1 + exp(exponent)).
  template <class Real, class Damped>
  NYBBLE_HOST_DEVICE Real apply(Real gate, Real up, Damped damped) const {
    // Comparisons, because fmin and fmax would turn NaN into the limit.
    if (gate > limit) gate = limit;
    if (up > limit) up = limit;
    if (up < -limit) up = -limit;
    return damped(gate, -sharpness * gate) * (up + up_offset);
  }

  bool operator==(const GatedActivation&) const = default;
};

}  // namespace nybble
