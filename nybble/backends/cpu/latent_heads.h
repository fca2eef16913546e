// What DeepSeek-V4's three attention kernels share.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/ops/latent.h"
#include "nybble/plan/kernel.h"

namespace nybble::cpu {

using LatentHead = std::array<float, kMaxHeadDimension>;

// Turns heads that share a position.
class PairRotation {
 public:
  PairRotation(const LatentShape& shape, const float* frequencies, int position) : pairs_(shape.rotated / 2) {
    for (int index = 0; index < pairs_; ++index) {
      const float angle = static_cast<float>(position) * frequencies[index];
      cosines_[index] = std::cos(angle);
      sines_[index] = std::sin(angle);
    }
  }

  // A `direction` of -1 turns it back.
  void apply(std::span<float> head, float direction = 1) const {
    float* pair = &head[head.size() - 2 * static_cast<size_t>(pairs_)];
    for (int index = 0; index < pairs_; ++index, pair += 2) {
      const float first = pair[0];
      const float sine = direction * sines_[index];
      pair[0] = first * cosines_[index] - pair[1] * sine;
      pair[1] = pair[1] * cosines_[index] + first * sine;
    }
  }

 private:
  int pairs_;
  std::array<float, kMaxHeadDimension / 2> cosines_;
  std::array<float, kMaxHeadDimension / 2> sines_;
};

inline void apply_hadamard(std::span<float> head) {
  for (size_t gap = 1; gap < head.size(); gap *= 2) {
    for (size_t index = 0; index < head.size(); ++index) {
      if ((index & gap) != 0) continue;
      const float first = head[index];
      head[index] += head[index + gap];
      head[index + gap] = first - head[index + gap];
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(head.size()));
  for (float& value : head) value *= scale;
}

inline Assessment assess_latent(const LatentShape& shape, const DeviceDescription& device, int64_t bytes,
                                int64_t flops) {
  Assessment assessment{
      .microseconds = roofline_microseconds(device, static_cast<double>(bytes), static_cast<double>(flops)),
      .precision = "float32"};
  assessment.reject_unless(std::max(shape.dimension, shape.index_dimension) <= kMaxHeadDimension,
                           "rows and index keys may have at most ", kMaxHeadDimension, " elements");
  return assessment;
}

}  // namespace nybble::cpu
