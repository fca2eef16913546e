// Eight neighbouring values of a row: what a thread moves at a time. They start on a 16-byte boundary.
#pragma once

#include "nybble/backends/cuda/warp.cuh"
#include "nybble/core/matrix_view.h"

namespace nybble::cuda {

constexpr int kChunkColumns = 8;

struct Chunk {
  float values[kChunkColumns] = {};

  __device__ void add_scaled(float factor, const Chunk& other) {
#pragma unroll
    for (int index = 0; index < kChunkColumns; ++index) {
      values[index] = fmaf(factor, other.values[index], values[index]);
    }
  }

  __device__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
    return sum;
  }
};

// A chunk as it is in memory, for an Element of Bf16, Fp16 or float.
template <class Element>
struct alignas(16) PackedChunk {
  static constexpr int kWords = kChunkColumns * sizeof(Element) / 4;
  uint32_t words[kWords] = {};

  __device__ static PackedChunk load(const Element* source) {
    return *reinterpret_cast<const PackedChunk*>(source);
  }

  __device__ void store(Element* target) const {
#pragma unroll
    for (int first = 0; first < kWords; first += 4) {
      // In PTX, because the compiler sometimes splits a conditional vector store into four.
      asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(reinterpret_cast<uint32_t*>(target) + first),
                   "r"(words[first]), "r"(words[first + 1]), "r"(words[first + 2]), "r"(words[first + 3])
                   : "memory");
    }
  }

  __device__ static PackedChunk of(const Chunk& chunk) {
    if constexpr (std::is_same_v<Element, float>) {
      return bit_cast<PackedChunk>(chunk);
    } else {
      PackedChunk packed;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        packed.words[word] = pack<Element>(chunk.values[2 * word], chunk.values[2 * word + 1]);
      }
      return packed;
    }
  }

  __device__ Chunk unpack() const {
    if constexpr (std::is_same_v<Element, float>) {
      return bit_cast<Chunk>(*this);
    } else {
      Chunk chunk;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const float2 pair = cuda::unpack<Element>(words[word]);
        chunk.values[2 * word] = pair.x;
        chunk.values[2 * word + 1] = pair.y;
      }
      return chunk;
    }
  }
};

// Calls `use` with a value of the Element for `dtype`.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ auto with_element(DType dtype, Use use) {
  if (dtype == DType::kFloat32) return use(float{});
  return dtype == DType::kFloat16 ? use(Fp16{}) : use(Bf16{});
}

// One value of any type. Its load stays in flight until it is unpacked.
struct PackedValue {
  uint32_t bits = 0;

  __device__ static PackedValue load(const MatrixView& row, int column) {
    return {row.dtype == DType::kFloat32 ? row.row<uint32_t>(0)[column] : row.row<uint16_t>(0)[column]};
  }

  __device__ float unpack(DType dtype) const {
    if (dtype == DType::kFloat32) return __uint_as_float(bits);
    return (dtype == DType::kFloat16 ? cuda::unpack<Fp16>(bits) : cuda::unpack<Bf16>(bits)).x;
  }
};

__device__ inline Chunk load_chunk(const MatrixView& matrix, int64_t row, int column) {
  return with_element(matrix.dtype, [&]<class Element>(Element) {
    return PackedChunk<Element>::load(matrix.row<Element>(row) + column).unpack();
  });
}

}  // namespace nybble::cuda
