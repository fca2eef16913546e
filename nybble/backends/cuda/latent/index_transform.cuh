// What the indexer's keys and queries both go through before they are rounded.
#pragma once

#include "nybble/backends/cuda/latent/index_launchers.h"
#include "nybble/backends/cuda/rotation.cuh"

namespace nybble::cuda {

// By the angle whose {cos, sin} is `turn`.
__device__ inline void turn_neighbours(float* pair, float2 turn) {
  const float2 turned = rotated({pair[0], pair[1]}, turn);
  pair[0] = turned.x;
  pair[1] = turned.y;
}

// The Hadamard transform / √size, of rows that neighbouring lanes hold in order. The whole warp calls it.
template <int kOwn>
__device__ void hadamard(float (&values)[kOwn]) {
  static_assert(kIndexDimension == 128);
  constexpr float kInverseRoot = 0.0883883476F;
#pragma unroll
  for (int distance = 1; distance < kOwn; distance *= 2) {
#pragma unroll
    for (int low = 0; low < kOwn; ++low) {
      if ((low & distance) != 0) continue;
      const float first = values[low];
      values[low] = first + values[low + distance];
      values[low + distance] = first - values[low + distance];
    }
  }
#pragma unroll
  for (int distance = 1; distance < kIndexDimension / kOwn; distance *= 2) {
    const float sign = (lane_index() & distance) != 0 ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, distance));
  }
#pragma unroll
  for (float& value : values) value *= kInverseRoot;
}

// It passes over NaN.
template <int kOwn>
__device__ float greatest_magnitude(const float (&values)[kOwn]) {
  float greatest = 0;
#pragma unroll
  for (const float value : values) greatest = fmaxf(greatest, fabsf(value));
  return greatest;
}

// 1 / UE8M0::decode(scale), for a scale up to 253.
__device__ inline float inverse_step(uint8_t scale) { return __uint_as_float((254U - scale) << 23); }

}  // namespace nybble::cuda
