// Programmatic dependent launch: a kernel may start, and fetch its weights, while the one before it runs.
//
// Every kernel started by launch() must call wait_for_previous_kernel() before it writes global memory or
// reads anything but weights and the RaggedBatch (but see DeltaRuleOp for slots). The compiler may move a
// load through `__restrict__` or `__ldg` across the wait, either way: never read activations so.
//
// A kernel may also read what was complete before the previous kernel's wait, if that kernel lets it start
// only after that wait. The MoE layer's down products and its combine read the logits and the routing so.
// The streamed down product also reads, past L1, what the previous kernel fenced before letting it start.
// That holds on Hopper, the only GPU that runs it, but PTX does not promise it.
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
