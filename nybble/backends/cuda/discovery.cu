#include "nybble/backends/cuda/backend.h"
#include "nybble/backends/cuda/discovery.h"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/plan/cuda_build.h"
#include "nybble/plan/gpu_properties.h"

namespace nybble::cuda {
namespace {

// Never launched: its attributes tell which of the compiled architectures the driver picked. No attribute
// tells sm_90a from sm_90, or sm_100f from sm_100, so its thread limit does.
constexpr int kSuffixMark = 64;
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM90_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
constexpr int kProbeThreads = kSuffixMark;
#else
constexpr int kProbeThreads = 32;
#endif
__global__ void __launch_bounds__(kProbeThreads) probe_kernel() {}

int attribute(cudaDeviceAttr which, int ordinal) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, ordinal), "describe the GPU");
  return value;
}

void require_gpu() {
  int driver = 0;
  require(cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0, "no NVIDIA driver was found");
  require(driver / 1000 >= CUDART_VERSION / 1000, "the NVIDIA driver supports CUDA ", driver / 1000,
          ", and nybble was built with CUDA ", CUDART_VERSION / 1000);
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU");
  require(count > 0, "no NVIDIA GPU was found");
}

// Whether so many multiprocessors are near enough together depends on the product, and on any partitioning.
bool wide_cluster_fits(const DeviceDescription& device) {
  const LaunchShape widest{dim3(kWideClusterBlocks), 32, device.shared_memory_per_block, kWideClusterBlocks};
  try {
    return resident_clusters(probe_kernel, widest, device) > 0;
  } catch (const Error&) {
    return false;
  }
}

// The code that the driver picked for this GPU, if any.
std::optional<GpuTarget> running_code() {
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, probe_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return std::nullopt;
  }
  check(status, "load its kernels");
  const bool suffixed = code.maxThreadsPerBlock == kSuffixMark;
  return GpuTarget{code.ptxVersion, suffixed ? GpuTarget::Reach::kExact : GpuTarget::Reach::kPortable};
}

}  // namespace

int current_gpu() {
  require_gpu();
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "find a GPU");
  return ordinal;
}

DeviceDescription describe_current_gpu() {
  const int ordinal = current_gpu();
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, ordinal), "describe the GPU");
  DeviceDescription device =
      describe_gpu({.name = gpu.name,
                    .capability = 10 * gpu.major + gpu.minor,
                    .processors = gpu.multiProcessorCount,
                    .shared_memory_per_block = static_cast<int64_t>(gpu.sharedMemPerBlockOptin),
                    .memory_bytes = static_cast<int64_t>(gpu.totalGlobalMem),
                    .clock_kilohertz = attribute(cudaDevAttrClockRate, ordinal),
                    .memory_clock_kilohertz = attribute(cudaDevAttrMemoryClockRate, ordinal),
                    .memory_bus_bits = gpu.memoryBusWidth,
                    .integrated = gpu.integrated != 0});
  // Only code that could use clusters can ask whether they fit. Other code is told to rebuild and see.
  const std::optional<GpuTarget> code = running_code();
  if (code && gpu.clusterLaunch != 0 && (code->capability < 90 || wide_cluster_fits(device))) {
    device.features.insert(Feature::kWideClusters);
  }
  return as_built(std::move(device), code, CUDART_VERSION, NYBBLE_FOUND_CUTLASS);
}

std::optional<std::string> why_unavailable() {
  try {
    describe_current_gpu();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace nybble::cuda
