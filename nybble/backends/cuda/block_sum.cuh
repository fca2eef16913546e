#pragma once

#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

// Every thread gets the result. A kernel may call it once.
__device__ inline float block_sum(float value) {
  __shared__ float warp_sums[32];
  value = warp_sum(value);
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane_index() < blockDim.x / 32 ? warp_sums[lane_index()] : 0);
}

}  // namespace nybble::cuda
