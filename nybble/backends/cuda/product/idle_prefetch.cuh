// While memory stands idle, L2 can fetch weights that will soon be read. Hopper only.
#pragma once

#include "nybble/backends/cuda/product/cost.h"
#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {

// One block's share, in runs of bytes. Asking any faster than memory reads would hold up other loads.
struct IdlePrefetch {
  static constexpr int kRunBytes = 8192;

  int runs = 0;
  unsigned cycles_apart = 0;

  static IdlePrefetch of(double idle_microseconds, int blocks, const DeviceDescription& device) {
    const double microseconds = roofline_microseconds(device, double{kRunBytes} * blocks, 0);
    return {static_cast<int>(idle_microseconds / microseconds),
            static_cast<unsigned>(microseconds * kCyclesPerMicrosecond)};
  }

  // One thread calls this. The runs are `stride` bytes apart, and stop at `end` or once is_late().
  template <class IsLate>
  __device__ void ask(const std::byte* next, const std::byte* end, int64_t stride, IsLate is_late) const {
    const auto start = static_cast<unsigned>(clock());
#pragma unroll 1
    for (int run = 0; run < runs && next + kRunBytes <= end; ++run, next += stride) {
      while (static_cast<unsigned>(clock()) - start < run * cycles_apart) __nanosleep(40);
      if (is_late()) return;
      ptx::prefetch_to_l2(next, kRunBytes);
    }
  }
};

// For a layer whose tokens are still being routed, but will take most of its experts. The runs lie evenly
// through all experts, so every block finds a share of its strips in L2, and memory stays busy with the rest.
struct GuessedExperts {
  IdlePrefetch prefetch;
  const std::byte* first = nullptr;
  int64_t bytes = 0;
  int64_t stride = 0;

  // For a grid of one block on each multiprocessor.
  static GuessedExperts of(const PackedWeight& weight, double idle_microseconds,
                           const DeviceDescription& device) {
    constexpr int kMostShare = 4;  // past a quarter, expanding would fall behind memory
    IdlePrefetch prefetch = IdlePrefetch::of(idle_microseconds, device.processors, device);
    const int64_t bytes = StripGeometry::of(weight.shape).strip_offset(weight.shape.experts, 0);
    const int64_t block_bytes = bytes / device.processors;
    prefetch.runs = static_cast<int>(
        std::min<int64_t>(prefetch.runs, block_bytes / kMostShare / IdlePrefetch::kRunBytes));
    if (prefetch.runs == 0) return {};
    return {prefetch, weight.data, bytes, block_bytes / prefetch.runs / 128 * 128};
  }

  // One thread of each block calls this.
  __device__ void ask() const {
    prefetch.ask(first + blockIdx.x * stride, first + bytes, gridDim.x * stride, [] { return false; });
  }
};

}  // namespace nybble::cuda
