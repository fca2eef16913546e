// Thread block clusters, whose blocks write to each other's shared memory. They need sm_90, and CUDA 12.1.
#pragma once

#include "nybble/backends/cuda/ptx/barrier.cuh"

namespace nybble::cuda::ptx {

// Once it returns, every block of the cluster has started, and its barriers can be used from the others.
__device__ inline void publish_barriers_to_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Writes to another block's copy of `target`, and reports the 16 bytes to that block's copy of `barrier`.
// Unlike a cluster barrier, this does not wait for the thread's stores to global memory.
__device__ inline void send(int block, void* target, float4 values, const Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [target], {%3,%4,%5,%6}, [barrier]; "
      "}"
      :
      : "r"(shared_address(target)), "r"(barrier.address()), "r"(block), "f"(values.x), "f"(values.y),
        "f"(values.z), "f"(values.w)
      : "memory");
}

}  // namespace nybble::cuda::ptx
