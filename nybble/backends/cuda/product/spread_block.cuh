// The product for the fewest tokens, with one block on each multiprocessor. Hopper only.
//
// A block's last warp copies its strips through a ring (spread_ring.cuh), often all of them before the wait
// for the input. The other warps load the input, twelve of them multiply, and then a thread adds up and
// finishes each row.
//
// Such a product is over in two or three microseconds, and a lone warp runs only 400 instructions in one. So
// whatever can be worked out before the wait is.
#pragma once

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/product/spread_shape.h"
#include "nybble/backends/cuda/product/tile_product.cuh"

namespace nybble::cuda {

// Blocks that start early go wherever there is room. With this many threads, a block takes more than half of
// a multiprocessor's registers, so no two share one. That leaves shared memory to spread its neighbours.
template <class Kernel>
int lone_block_threads(Kernel kernel) {
  constexpr int kSchedulerRegisters = 16 * 1024;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const int scheduler_warps = kSchedulerRegisters / 2 / (32 * round_up(attributes.numRegs, 8)) + 1;
  return std::clamp(4 * scheduler_warps, kSpreadWarps, 32) * 32;
}

__device__ inline bool copies_weights() { return threadIdx.x >= blockDim.x - 32; }
__device__ inline int loading_threads() { return min(kSpreadThreads, blockDim.x - 32); }
__device__ inline bool only_takes_room() { return threadIdx.x >= loading_threads() && !copies_weights(); }

enum class SpreadMeeting : uint8_t { kStart = 1, kInput, kSums };

// A barrier of some of the block's warps.
template <SpreadMeeting kMeeting>
__device__ void meet(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(static_cast<int>(kMeeting)), "r"(threads) : "memory");
}

// The compiler would otherwise put off working these out until they are used.
template <class... Values>
__device__ __forceinline__ void settle(Values&... values) {
  const auto settle_one = []<class Value>(Value& value) {
    if constexpr (sizeof(Value) == 8) {
      asm volatile("" : "+l"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
  };
  (settle_one(values), ...);
}

// Unlike pointers into shared memory, its addresses can be settled.
__device__ inline ptx::SharedAddress spread_memory(int offset) {
  return ptx::shared_address(dynamic_shared_memory()) + offset;
}

template <class Element>
__device__ Element& in_shared(ptx::SharedAddress address) {
  return *static_cast<Element*>(__cvta_shared_to_generic(address));
}

// The multipliers' sums for one row of strip `result` / tokens and token `result` % tokens.
__device__ inline ptx::SharedAddress sums_address(int result, int row) {
  return spread_memory(kSpreadResults) + result * kSpreadResultBytes + row * kSpreadRowBytes;
}

// Of one float for each multiplier, in a fixed order.
__device__ inline float total_at(ptx::SharedAddress address) {
  static_assert(kSpreadMultipliers == 12);
  float4 sum = in_shared<float4>(address);
  add_scaled(sum, 1, in_shared<float4>(address + 16));
  add_scaled(sum, 1, in_shared<float4>(address + 32));
  return sum.x + sum.y + (sum.z + sum.w);
}

// Where thread 16·r + i finishes row i of result r.
__device__ inline RowPlace own_row(int strip) { return {strip, lane_index() / 8 % 2, lane_index() % 8}; }

// Then, in a gated strip, the threads of the gate rows get the activation.
__device__ inline float activated_with_up(GatedActivation activation, float value) {
  return activated(activation, value, __shfl_down_sync(kAllLanes, value, kStripRows / 2));
}

// The loading threads bring rows of 16-bit values to shared memory, with zeros where the weight is padded.
class PlainInput {
 public:
  // It may run before the previous kernel has finished.
  __device__ PlainInput(const SpreadShape& shape, const StripGeometry& geometry, const Bits16* input,
                        int64_t row_stride, int rows)
      : shape_(shape),
        geometry_(geometry),
        input_(input),
        row_stride_(row_stride),
        end_(rows * row_chunks()) {
    seek();
    settle(source_, target_, column_, end_);
  }

  __device__ void start_copies() {
#pragma unroll 1
    while (chunk_ < end_) {
      // Past L1, a copy to a row that starts inside a sector takes three times as long.
      ptx::copy_16_or_zero</*kThroughL1=*/true>(target_, source_, column_ < geometry_.columns);
      chunk_ += loading_threads();
      seek();
    }
    ptx::commit_copies();
  }

  __device__ void load() {
    start_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  __device__ int row_chunks() const { return geometry_.tiles * (kTileColumns / 8); }

  __device__ void seek() {
    const int row = quotient(chunk_, row_chunks());
    column_ = (chunk_ - row * row_chunks()) * 8;
    source_ = input_ + row * row_stride_ + column_;
    target_ = spread_memory(shape_.input) + row * shape_.row_bytes + column_ * 2;
  }

  const SpreadShape& shape_;
  const StripGeometry& geometry_;
  const Bits16* input_;
  int64_t row_stride_;
  int end_;
  // What this thread copies next.
  int chunk_ = threadIdx.x;
  int column_;
  const Bits16* source_;
  ptx::SharedAddress target_;
};

// Where a thread's value of the output goes, if it has one.
template <class Element>
class OutputPlace {
 public:
  __device__ OutputPlace(const OutputView& output, int64_t row, int column, bool exists) : output_(output) {
    const int64_t offset = (row * output.row_stride + column) * (output.is_float32 ? 4 : 2);
    address_ = exists ? __cvta_generic_to_global(output.data) + offset : 0;
    settle(address_);
  }

  __device__ void store(float value) const {
    if (address_ == 0) return;
    OutputView{__cvta_global_to_generic(address_), 0, output_.is_float32}.store<Element>(0, 0, value);
  }

 private:
  const OutputView& output_;
  size_t address_;
};

}  // namespace nybble::cuda
