// Hopper's shared-memory barriers (mbarrier), and the copies that report to them.
#pragma once

#include "nybble/backends/cuda/ptx/async_copy.cuh"

namespace nybble::cuda::ptx {

// It completes a phase once it has had its arrivals and any bytes that it was told to expect.
class Barrier {
 public:
  // A warp takes 30 ns over each, even if its lanes prepare different ones.
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Predicated: a branch between wgmma instructions can make the assembler serialise them.
  __device__ void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred go; setp.ne.b32 go, %1, 0; @go mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(static_cast<int>(condition))
        : "memory");
  }

  // One arrival for the whole warp, once all its lanes are here.
  __device__ void arrive_as_warp(bool condition = true) {
    __syncwarp();
    arrive_if(condition && threadIdx.x % 32 == 0);
  }

  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives later, when this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has already ended.
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // The same, without waiting.
  __device__ bool has_ended(int parity) const {
    int ended;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, "
        "done; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  __device__ SharedAddress address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A place in a ring of stages, and the parity of its barriers' phase.
struct RingCursor {
  int slot = 0;
  int lap = 0;

  __device__ void advance(int slots, int step = 1) {
    slot += step;
    if (slot < slots) return;
    slot -= slots;
    lap ^= 1;
  }
};

// L2 drops first what is read only once. A layer's weights would otherwise push out its activations.
__device__ inline uint64_t read_once_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The addresses and the size are multiples of 16.
__device__ inline void copy_bytes(SharedAddress target, const void* source, int bytes,
                                  const Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// The same from one lane of a whole warp, which also arrives, expecting the bytes. They are read only once.
__device__ inline void copy_bytes_as_warp(SharedAddress target, const void* source, int bytes,
                                          const Barrier& barrier) {
  asm volatile(
      "{ .reg .pred leads; elect.sync _|leads, 0xFFFFFFFF;\n"
      "@leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "@leads cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4; }" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(read_once_policy())
      : "memory");
}

// The tensor memory accelerator copies the box at {x, y, z} of a tensor map. What lies outside becomes zeros.
__device__ inline void copy_box(SharedAddress target, const void* tensor_map, int3 corner,
                                const Barrier& barrier, bool read_once = false) {
  if (read_once) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(tensor_map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()),
        "l"(read_once_policy())
        : "memory");
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(target),
      "l"(tensor_map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address())
      : "memory");
}

__device__ inline void prefetch_tensor_map(const void* tensor_map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(tensor_map));
}

}  // namespace nybble::cuda::ptx
