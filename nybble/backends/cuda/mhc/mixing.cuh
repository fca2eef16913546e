#pragma once

#include "nybble/backends/cuda/mhc/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda::mhc {

// Sinkhorn's iteration, which is much of a call's time at few tokens. The matrix stays as it is, and each
// row and column keeps the product of all that it has been divided by: 24 instructions a step instead of 36.
class Sinkhorn {
 public:
  __device__ Sinkhorn(const float (&matrix)[kMhcPairs], const MhcSettings& settings) : matrix_(matrix) {
    step<kMhcStreams, 1>(columns_, rows_, settings.sinkhorn_epsilon);
#pragma unroll 4
    for (int iteration = 1; iteration < settings.sinkhorn_iterations; ++iteration) {
      step<1, kMhcStreams>(rows_, columns_, settings.sinkhorn_epsilon);
      step<kMhcStreams, 1>(columns_, rows_, settings.sinkhorn_epsilon);
    }
  }

  __device__ float result(int pair) const {
    return matrix_[pair] * rows_.factors[pair / kMhcStreams] * columns_.factors[pair % kMhcStreams];
  }

 private:
  struct Lines {
    float divisors[kMhcStreams] = {1, 1, 1, 1};
    float factors[kMhcStreams] = {1, 1, 1, 1};  // their reciprocals
  };

  // A line with divisor d sums to s / d. Dividing by that plus epsilon makes the divisor s + epsilon · d.
  template <int kAlong, int kAcross>
  __device__ void step(Lines& lines, const Lines& crossing, float epsilon) const {
#pragma unroll
    for (int line = 0; line < kMhcStreams; ++line) {
      float& divisor = lines.divisors[line];
      divisor *= epsilon;
#pragma unroll
      for (int index = 0; index < kMhcStreams; ++index) {
        divisor = fmaf(matrix_[line * kAcross + index * kAlong], crossing.factors[index], divisor);
      }
      lines.factors[line] = fast_reciprocal(divisor);
    }
  }

  const float (&matrix_)[kMhcPairs];
  Lines rows_;
  Lines columns_;
};

// One thread works out post and combination, from mixes that are already divided by the residual's RMS.
__device__ inline void store_mixing(const MhcSettings& settings, const float* mixes, const float* scales,
                                    const float* bases, const MhcMixing& mixing, int64_t token) {
  float post[kMhcStreams];
  float combination[kMhcPairs];
  nybble::mhc::post_weights(settings, mixes, scales, bases, post);
  nybble::mhc::first_combination(settings, mixes, scales, bases, combination);
  const Sinkhorn sinkhorn(combination, settings);
#pragma unroll
  for (int stream = 0; stream < kMhcStreams; ++stream) mixing.post.row<float>(token)[stream] = post[stream];
#pragma unroll
  for (int pair = 0; pair < kMhcPairs; ++pair)
    mixing.combination.row<float>(token)[pair] = sinkhorn.result(pair);
}

}  // namespace nybble::cuda::mhc
