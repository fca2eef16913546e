#pragma once

#include <cuda_runtime.h>

#include <string_view>

#include "nybble/plan/kernel.h"

namespace nybble::cuda {

inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later, unrelated call does not report it again
  fail("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  int64_t shared_bytes = 0;
};

// Launches a kernel that keeps the rules of ptx/dependent_launch.cuh.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const LaunchContext& context,
            const Arguments&... arguments) {
  // Kernels can share a multiprocessor only if they split its L1 and shared memory alike.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "configure a kernel");
  constexpr int64_t kNeedsNoOptIn = 32 * 1024;  // 48 KiB, less room for static shared memory
  if (shape.shared_bytes > kNeedsNoOptIn) {
    // Always the device's limit: threads that launch one kernel with different sizes must not race.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    const auto limit = static_cast<int>(context.device->shared_memory_per_block - attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
          "reserve shared memory");
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(context.stream),
                                  .attrs = &overlap,
                                  .numAttrs = context.device->has(Feature::kDependentLaunch) ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace nybble::cuda
