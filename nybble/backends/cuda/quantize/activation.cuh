#pragma once

#include "nybble/backends/cuda/chunk.cuh"

namespace nybble::cuda {

// SiLU(gate) · up for one chunk, rounded once. The fused quantiser and the activation by itself share it, so
// they give the same bytes.
template <class Element>
__device__ PackedChunk<Element> silu_and_mul(const Chunk& gate, const Chunk& up) {
  Chunk result = gate;
#pragma unroll
  for (int index = 0; index < kChunkColumns; ++index) {
    float& value = result.values[index];
    value = value * fast_reciprocal(1 + fast_exp2(value * -kLog2E)) * up.values[index];
  }
  return PackedChunk<Element>::of(result);
}

}  // namespace nybble::cuda
