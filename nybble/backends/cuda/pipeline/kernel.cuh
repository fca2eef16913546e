// The pipeline's kernel, which only deals out the roles of state.cuh. Each tile type takes most of a minute
// to compile, so the files in instances/ share them out.
#pragma once

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/pipeline/gatherer.cuh"
#include "nybble/backends/cuda/pipeline/multiplier.cuh"
#include "nybble/backends/cuda/pipeline/scheduler.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda::pipeline {

template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    pipeline_kernel(const __grid_constant__ Parameters parameters) {
  static_assert(sizeof(SharedState<Tile>) <= kShape<Tile>.shared_bytes());
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<SharedState<Tile>*>(dynamic_shared_memory());
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(&parameters.products[0].tile_map);
    shared.initialize();
    ptx::fence_async_proxy();
  }
  __syncthreads();

  // Only the scheduler waits for the previous kernel. The other roles touch nothing before it announces an
  // item.
  if (warp < kMultiplierWarps) {
    ptx::grow_registers<224>();
    Multiplier<Tile>(shared, warp).run(parameters);
  } else {
    ptx::shrink_registers<56>();
    if (warp < kMultiplierWarps + kGathererWarps) {
      Gatherer<Tile>(parameters, shared, threadIdx.x - kMultiplierWarps * 32).run();
    } else if (warp > kMultiplierWarps + kGathererWarps) {
      if (lane_index() == 0) parameters.guessed.ask();
      __syncwarp();
      publish_items(parameters, shared);
    } else if (lane_index() == 0) {
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();  // only after the wait: the combine reads the routing before its own
      schedule_and_copy_weights(parameters, shared);
    }
  }
#endif
}

template <class Tile>
void launch_kernel(const Parameters& parameters, const LaunchContext& context) {
  launch(pipeline_kernel<Tile>, {dim3(context.device->processors), kThreads, kShape<Tile>.shared_bytes()},
         context, parameters);
}

}  // namespace nybble::cuda::pipeline
