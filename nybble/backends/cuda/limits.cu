#include <algorithm>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/limits.h"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/ptx/wgmma.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsPerThread = 8;
constexpr int kProductRounds = 2048;
constexpr int kProductTokens = 128;

// Real data, because zeros draw less power and so run faster.
__device__ uint4 random_bf16(int64_t index) {
  const uint64_t low = generated_values({}, WeightFormat::kBFloat16, 2 * index);
  const uint64_t high = generated_values({}, WeightFormat::kBFloat16, 2 * index + 1);
  return bit_cast<uint4>(ulonglong2{low, high});
}

__device__ int64_t first_load() { return int64_t{blockIdx.x} * kLoadsPerThread * kThreads + threadIdx.x; }

__global__ void __launch_bounds__(kThreads) fill_kernel(uint4* data) {
  for (int load = 0; load < kLoadsPerThread; ++load) {
    data[first_load() + load * kThreads] = random_bf16(first_load() + load * kThreads);
  }
}

__global__ void __launch_bounds__(kThreads) read_kernel(uint4* data) {
  uint32_t digest = 0;
#pragma unroll
  for (int load = 0; load < kLoadsPerThread; ++load) {
    const uint4 words = __ldcs(data + first_load() + load * kThreads);
    digest ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (digest == 1) data[0].x = digest;  // keeps the loads from being optimised away
}

// Each warp multiplies 16 rows by 128 tokens by 64 columns a round, with the fastest instruction compiled in.
__global__ void __launch_bounds__(kThreads) product_kernel(float* sink) {
  uint4 weights[4];
  for (int step = 0; step < 4; ++step) weights[step] = random_bf16(threadIdx.x * 4 + step);
  float sums[kProductTokens / 8][4] = {};
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ __align__(1024) uint4 input[kProductTokens * 8];
  for (int index = threadIdx.x; index < kProductTokens * 8; index += kThreads)
    input[index] = random_bf16(~index);
  ptx::fence_async_proxy();
  __syncthreads();
  for (int round = 0; round < kProductRounds; ++round) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::Wgmma<kProductTokens>::add<Bf16>(sums, weights[step],
                                            ptx::input_descriptor(ptx::shared_address(input)) + 2 * step);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
#else
  for (auto& group : sums) group[0] = random_unit(0, &group - sums);  // or the groups would be computed once
  for (int round = 0; round < kProductRounds; ++round) {
#pragma unroll
    for (const uint4& step : weights) {
#pragma unroll
      for (auto& group : sums) ptx::mma(group, step, step.w, step.x);
    }
  }
#endif
  float total = 0;
#pragma unroll
  for (const auto& group : sums) total += group[0] + group[1] + group[2] + group[3];
  if (total == 1) *sink = total;
}

double best_seconds(Device& device, const std::function<void()>& work) {
  double best = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) best = std::min(best, device.time_microseconds(work) * 1e-6);
  check(cudaGetLastError(), "measure the device's limits");
  return best;
}

}  // namespace

MeasuredLimits measure_limits(Device& device) {
  const auto stream = static_cast<cudaStream_t>(device.stream());
  constexpr int64_t kBlockBytes = kThreads * kLoadsPerThread * sizeof(uint4);
  const auto blocks = static_cast<int>(std::min(int64_t{4} << 30, device.free_memory() / 2) / kBlockBytes);
  const Buffer buffer = device.allocate(blocks * kBlockBytes, "measuring memory bandwidth");
  auto* data = reinterpret_cast<uint4*>(buffer.get());
  fill_kernel<<<blocks, kThreads, 0, stream>>>(data);
  const double read_seconds =
      best_seconds(device, [&] { read_kernel<<<blocks, kThreads, 0, stream>>>(data); });
  const int64_t copied_bytes = blocks / 2 * kBlockBytes;
  const double copy_seconds = best_seconds(device, [&] {
    cudaMemcpyAsync(buffer.get() + copied_bytes, buffer.get(), copied_bytes, cudaMemcpyDeviceToDevice,
                    stream);
  });

  const int product_blocks = 2 * device.description().processors;
  const double product_seconds = best_seconds(device, [&] {
    product_kernel<<<product_blocks, kThreads, 0, stream>>>(reinterpret_cast<float*>(data));
  });
  const double flops = 2.0 * 16 * kProductTokens * 64 * kProductRounds * (kThreads / 32) * product_blocks;
  return {static_cast<double>(blocks * kBlockBytes) / read_seconds, flops / product_seconds,
          2 * static_cast<double>(copied_bytes) / copy_seconds};
}

}  // namespace nybble::cuda
