#pragma once

#include "nybble/backends/cuda/mhc/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda::mhc {

// One thread works out post and combination, from mixes that are already divided by the residual's RMS.
__device__ inline void store_mixing(const MhcSettings& settings, const float* mixes, const float* scales,
                                    const float* bases, const MhcMixing& mixing, int64_t token) {
  float post[kMhcStreams];
  float combination[kMhcPairs];
  nybble::mhc::post_weights(settings, mixes, scales, bases, post);
  nybble::mhc::combination_weights(settings, mixes, scales, bases, combination);
#pragma unroll
  for (int stream = 0; stream < kMhcStreams; ++stream) mixing.post.row<float>(token)[stream] = post[stream];
#pragma unroll
  for (int pair = 0; pair < kMhcPairs; ++pair) mixing.combination.row<float>(token)[pair] = combination[pair];
}

}  // namespace nybble::cuda::mhc
