#pragma once

namespace nybble::cuda {

// To save registers, the assembler puts off some loads until others have come, and so pays their latency
// several times. It moves no load across a barrier. The whole block must call this.
__device__ inline void finish_issuing_loads() { __syncthreads(); }

}  // namespace nybble::cuda
