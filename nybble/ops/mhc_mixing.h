// How mHC turns a token's 24 projections into its mixing weights, on host and device.
#pragma once

#include <cmath>

#include "nybble/core/portable.h"

namespace nybble {

constexpr int kMhcStreams = 4;
constexpr int kMhcPairs = kMhcStreams * kMhcStreams;
constexpr int kMhcMixes = 2 * kMhcStreams + kMhcPairs;  // pre, post, combination

// The defaults are DeepSeek-V4's.
struct MhcSettings {
  float rms_epsilon = 1e-6F;
  float pre_epsilon = 1e-6F;
  float sinkhorn_epsilon = 1e-6F;
  float post_scale = 2;
  int sinkhorn_iterations = 20;
  bool epsilon_outside_root = false;  // divide by √mean + rms_epsilon, not by √(mean + rms_epsilon)
  float norm_epsilon = 1e-6F;         // of the RMSNorm that follows, if it has a weight

  bool operator==(const MhcSettings&) const = default;
};

namespace mhc {

// On a GPU, exact division and roots would take most of a call's time at few tokens. These are good to 22
// bits.
template <class Real>
NYBBLE_HOST_DEVICE Real divide(Real value, Real divisor) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(divisor));
  return value * divisor;
#else
  return value / divisor;
#endif
}

template <class Real>
NYBBLE_HOST_DEVICE Real square_root(Real value) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::sqrt(value);
#endif
}

// What the projections of a residual with this mean square are multiplied by.
template <class Real>
NYBBLE_HOST_DEVICE Real inverse_rms(const MhcSettings& settings, Real mean_square) {
  const bool outside = settings.epsilon_outside_root;
  return divide<Real>(1, square_root(mean_square + (outside ? 0 : settings.rms_epsilon)) +
                             (outside ? settings.rms_epsilon : 0));
}

template <class Real>
NYBBLE_HOST_DEVICE Real sigmoid(Real logit) {
  return divide<Real>(1, 1 + std::exp(-logit));
}

template <class Real>
NYBBLE_HOST_DEVICE Real pre_weight(const MhcSettings& settings, Real mix, float scale, float base) {
  return sigmoid(mix * scale + base) + settings.pre_epsilon;
}

// Each of the next three takes a token's mixes [24], scales [3] and bases [24]. pre_weights reads only the
// first 4, 1 and 4 of them, which are all that the head has.

template <class Real>
NYBBLE_HOST_DEVICE void pre_weights(const MhcSettings& settings, const Real* mixes, const float* scales,
                                    const float* bases, Real* pre) {
  for (int stream = 0; stream < kMhcStreams; ++stream) {
    pre[stream] = pre_weight(settings, mixes[stream], scales[0], bases[stream]);
  }
}

template <class Real>
NYBBLE_HOST_DEVICE void post_weights(const MhcSettings& settings, const Real* mixes, const float* scales,
                                     const float* bases, Real* post) {
  for (int stream = 0; stream < kMhcStreams; ++stream) {
    const int mix = kMhcStreams + stream;
    post[stream] = settings.post_scale * sigmoid(mixes[mix] * scales[1] + bases[mix]);
  }
}

// Divides each of a 4x4 matrix's rows (`along` = 1) or columns (`along` = 4) by its sum plus epsilon.
template <class Real>
NYBBLE_HOST_DEVICE void normalize_lines(Real* matrix, int along, float epsilon) {
  for (int line = 0; line < kMhcStreams; ++line) {
    Real* first = matrix + line * (kMhcStreams / along);
    Real sum = 0;
    for (int index = 0; index < kMhcStreams; ++index) sum += first[index * along];
    for (int index = 0; index < kMhcStreams; ++index)
      first[index * along] = divide(first[index * along], sum + epsilon);
  }
}

// combination [source stream][target stream], as it starts: a softmax along rows, plus epsilon.
template <class Real>
NYBBLE_HOST_DEVICE void first_combination(const MhcSettings& settings, const Real* mixes, const float* scales,
                                          const float* bases, Real* combination) {
  for (int source = 0; source < kMhcStreams; ++source) {
    Real* row = combination + source * kMhcStreams;
    const int first = (2 + source) * kMhcStreams;
    for (int target = 0; target < kMhcStreams; ++target) {
      row[target] = mixes[first + target] * scales[2] + bases[first + target];
    }
    const Real largest = std::fmax(std::fmax(row[0], row[1]), std::fmax(row[2], row[3]));
    for (int target = 0; target < kMhcStreams; ++target) row[target] = std::exp(row[target] - largest);
  }
  normalize_lines(combination, 1, 0);
  for (int pair = 0; pair < kMhcPairs; ++pair) combination[pair] += settings.sinkhorn_epsilon;
}

// Sinkhorn's iteration then brings it toward doubly stochastic.
template <class Real>
void combination_weights(const MhcSettings& settings, const Real* mixes, const float* scales,
                         const float* bases, Real* combination) {
  first_combination(settings, mixes, scales, bases, combination);
  const float epsilon = settings.sinkhorn_epsilon;
  normalize_lines(combination, kMhcStreams, epsilon);
  for (int iteration = 1; iteration < settings.sinkhorn_iterations; ++iteration) {
    normalize_lines(combination, 1, epsilon);
    normalize_lines(combination, kMhcStreams, epsilon);
  }
}

}  // namespace mhc
}  // namespace nybble
