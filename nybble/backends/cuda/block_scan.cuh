#pragma once

#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

struct Scan {
  int2 earlier;  // the sum over the threads before this one
  int2 total;
};

// A barrier must come between two calls.
__device__ inline Scan scan_block(int2 value) {
  __shared__ int2 warp_totals[32];
  int2 running = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int2 earlier{__shfl_up_sync(kAllLanes, running.x, distance),
                       __shfl_up_sync(kAllLanes, running.y, distance)};
    if (lane_index() >= distance) running = {running.x + earlier.x, running.y + earlier.y};
  }
  if (lane_index() == 31) warp_totals[threadIdx.x / 32] = running;
  __syncthreads();
  const auto sum_of_warps = [](int warps) {
    const int2 own = lane_index() < warps ? warp_totals[lane_index()] : int2{};
    return int2{integer_sum(own.x), integer_sum(own.y)};
  };
  const int2 before = sum_of_warps(threadIdx.x / 32);
  return {{before.x + running.x - value.x, before.y + running.y - value.y}, sum_of_warps(blockDim.x / 32)};
}

}  // namespace nybble::cuda
