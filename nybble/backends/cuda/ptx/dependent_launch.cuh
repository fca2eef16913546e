// Programmatic dependent launch: a kernel may start, and fetch its weights, while the one before it runs.
//
// Every kernel started by launch() must call wait_for_previous_kernel() before it writes global memory or
// reads anything but weights. Activations must not be read through `__restrict__` or `__ldg`, which would let
// the compiler move the load above the wait.
#pragma once

namespace nybble::cuda::ptx {

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace nybble::cuda::ptx
