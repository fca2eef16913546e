// The arithmetic of rotary position embeddings.
#pragma once

#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

// {cos, sin}. The fast functions are accurate only near zero, so whole turns come off first, in two steps.
__device__ inline float2 rotation(float angle) {
  const float turns = rintf(angle * 0.159154943F);
  const float rest = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
  return {__cosf(rest), __sinf(rest)};
}

// By the float32 product of the two. A negative position turns back.
__device__ inline float2 rotation(int position, float frequency) {
  return rotation(__fmul_rn(static_cast<float>(position), frequency));
}

__device__ inline float2 rotated(float2 pair, float2 rotation) {
  return {fmaf(pair.x, rotation.x, -pair.y * rotation.y), fmaf(pair.x, rotation.y, pair.y * rotation.x)};
}

}  // namespace nybble::cuda
