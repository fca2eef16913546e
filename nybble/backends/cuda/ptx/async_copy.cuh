// Copies from global to shared memory that bypass registers (cp.async). Turing has none, so there each
// copy is a load and a store, and has finished when it returns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nybble::cuda::ptx {

// PTX addresses shared memory by 32-bit offsets, which also keeps pointer arithmetic to one instruction.
using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

#if __CUDA_ARCH__ >= 800

// No L2 cache hint: for sm_90, ptxas 13.0 gives a hinted cp.async an invalid descriptor register.
__device__ inline void copy_16(SharedAddress target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

__device__ inline void copy_4(SharedAddress target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Writes zeros, and leaves `source` unread, unless `valid`. L1 is for what a multiprocessor reads many times.
template <bool kThroughL1 = false>
__device__ inline void copy_16_or_zero(SharedAddress target, const void* source, bool valid) {
  const int bytes = valid ? 16 : 0;
  if constexpr (kThroughL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
                 : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's latest groups are unfinished.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

template <bool kThroughL1 = false>
__device__ inline void copy_16_or_zero(SharedAddress target, const void* source, bool valid) {
  const uint4 words = valid ? __ldcg(static_cast<const uint4*>(source)) : uint4{};
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(target), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ inline void copy_16(SharedAddress target, const void* source) {
  copy_16_or_zero(target, source, true);
}

__device__ inline void copy_4(SharedAddress target, const void* source) {
  const uint32_t word = __ldcg(static_cast<const uint32_t*>(source));
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(word) : "memory");
}

__device__ inline void commit_copies() {}

template <int kPending>
__device__ inline void wait_for_copies() {}

#endif

// A block or a warp asks L2 for some memory. Unlike a load, that is safe while another kernel writes there.
template <bool kWholeBlock>
__device__ inline void prefetch_lines(const void* address, int bytes) {
  constexpr int kLineBytes = 128;
  const int threads = kWholeBlock ? blockDim.x : 32;
#pragma unroll 1
  for (int offset = threadIdx.x % threads * kLineBytes; offset < bytes; offset += threads * kLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const std::byte*>(address) + offset)
                 : "memory");
  }
}

// From sm_90 on. The address and the size are multiples of 16.
__device__ inline void prefetch_to_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

}  // namespace nybble::cuda::ptx
