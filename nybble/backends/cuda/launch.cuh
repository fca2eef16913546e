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
  int cluster_blocks = 1;    // along x
  bool prefers_l1 = false;   // for a kernel whose loads need the room; it cannot overlap the others
  bool starts_early = true;  // if not, it starts only once every earlier kernel has finished
};

namespace detail {

template <class Kernel>
void configure(Kernel kernel, const LaunchShape& shape, const DeviceDescription& device) {
  // Kernels can share a multiprocessor only if they split its L1 and shared memory alike.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             shape.prefers_l1 ? cudaSharedmemCarveoutMaxL1 : cudaSharedmemCarveoutMaxShared),
        "configure a kernel");
  constexpr int64_t kNeedsNoOptIn = 32 * 1024;  // 48 KiB, less room for static shared memory
  if (shape.shared_bytes > kNeedsNoOptIn) {
    // Always the device's limit: threads that launch one kernel with different sizes must not race.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    const auto limit = static_cast<int>(device.shared_memory_per_block - attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
          "reserve shared memory");
  }
  if (shape.cluster_blocks > 1) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allow wide clusters");
  }
}

class LaunchConfig {
 public:
  LaunchConfig(const LaunchShape& shape, const LaunchContext& context)
      : config_{.gridDim = shape.blocks,
                .blockDim = dim3(shape.threads),
                .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                .stream = static_cast<cudaStream_t>(context.stream),
                .attrs = attributes_} {
    if (shape.cluster_blocks > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1,
                                                             1};
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  cudaLaunchAttributeValue& add(cudaLaunchAttributeID attribute) {
    attributes_[config_.numAttrs].id = attribute;
    return attributes_[config_.numAttrs++].val;
  }

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttribute attributes_[2] = {};
  cudaLaunchConfig_t config_;
};

}  // namespace detail

// Launches a kernel that keeps the rules of ptx/dependent_launch.cuh.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const LaunchContext& context,
            const Arguments&... arguments) {
  detail::configure(kernel, shape, *context.device);
  detail::LaunchConfig config(shape, context);
  if (shape.starts_early && context.device->has(Feature::kDependentLaunch)) {
    config.add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelEx(config.get(), kernel, arguments...), "launch a kernel");
}

// How many clusters of this shape the GPU runs at once. It is 0 if none fits.
template <class Kernel>
int resident_clusters(Kernel kernel, const LaunchShape& shape, const DeviceDescription& device) {
  detail::configure(kernel, shape, device);
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, kernel, detail::LaunchConfig(shape, {}).get()) ==
      cudaSuccess) {
    return clusters;
  }
  cudaGetLastError();
  return 0;
}

}  // namespace nybble::cuda
