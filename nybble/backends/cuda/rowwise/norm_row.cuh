// One block's pass over a row of AddNormOp. A thread takes eight neighbouring columns at a time.
#pragma once

#include "nybble/backends/cuda/block_sum.cuh"
#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/ops/add_norm.h"

namespace nybble::cuda {

struct EightFloats {
  float4 low;
  float4 high;

  __device__ uint4 as_bf16(float factor = 1) const {
    return {pack_bf16(low.x * factor, low.y * factor), pack_bf16(low.z * factor, low.w * factor),
            pack_bf16(high.x * factor, high.y * factor), pack_bf16(high.z * factor, high.w * factor)};
  }

  __device__ EightFloats times(const EightFloats& other) const {
    return {product_of(low, other.low), product_of(high, other.high)};
  }

  __device__ float sum_of_squares() const {
    return sum_of(product_of(low, low)) + sum_of(product_of(high, high));
  }

 private:
  __device__ static float4 product_of(float4 one, float4 other) {
    return {one.x * other.x, one.y * other.y, one.z * other.z, one.w * other.w};
  }

  __device__ static float sum_of(float4 values) { return values.x + values.y + (values.z + values.w); }
};

class NormRow {
 public:
  __device__ NormRow(const AddNormOp& op, const AddNormOp::Arguments& arguments)
      : op_(op), arguments_(arguments), hidden_(static_cast<int>(op.hidden)) {}

  // It may run before the previous kernel has finished.
  __device__ void prefetch_weights() const { ptx::prefetch_lines<true>(arguments_.weight, hidden_ * 4); }

  __device__ EightFloats weights(int column) const {
    return *reinterpret_cast<const EightFloats*>(arguments_.weight + column);
  }

  // Of a row of the residual and the same row of any update.
  __device__ EightFloats sums(const float* residual, const Bf16* update, int column) const {
    auto values = *reinterpret_cast<const EightFloats*>(residual + column);
    uint4 added{};
    if (arguments_.update.data != nullptr) added = *reinterpret_cast<const uint4*>(update + column);
    add_scaled(values.low, op_.update_scale, unpack<Bf16>(added.x, added.y));
    add_scaled(values.high, op_.update_scale, unpack<Bf16>(added.z, added.w));
    return values;
  }

  __device__ float factor(float sum_of_squares) const {
    return rsqrtf(__fdividef(sum_of_squares, static_cast<float>(hidden_)) + op_.epsilon);
  }

  // Calls use(column, sums, sums times the norm's weights), and returns the factor that the latter still
  // lack. It ends with a barrier.
  template <class Use>
  __device__ float weigh(int64_t row, Use use) const {
    const float* residual = address_of<float>(arguments_.residual, row);
    const Bf16* update = address_of<Bf16>(arguments_.update, row);
    float squares = 0;
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < hidden_; column += blockDim.x * 8) {
      const EightFloats factors = weights(column);
      const EightFloats values = sums(residual, update, column);
      squares += values.sum_of_squares();
      use(column, values, values.times(factors));
    }
    return factor(block_sum(squares));
  }

  // The whole operation for one token. It uses norm_shared_bytes() of dynamic shared memory.
  __device__ void write(int64_t token) const {
    const int64_t row = arguments_.selected_rows != nullptr ? arguments_.selected_rows[token] : token;
    auto* kept = reinterpret_cast<EightFloats*>(dynamic_shared_memory());
    float* sum =
        address_of<float>(arguments_.sum.data != nullptr ? arguments_.sum : arguments_.residual, row);
    const float factor = weigh(row, [&](int column, const EightFloats& sums, const EightFloats& weighted) {
      kept[column / 8] = weighted;
      *reinterpret_cast<EightFloats*>(sum + column) = sums;
    });
    Bf16* output = address_of<Bf16>(arguments_.output, token);
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < hidden_; column += blockDim.x * 8) {
      *reinterpret_cast<uint4*>(output + column) = kept[column / 8].as_bf16(factor);
    }
  }

 private:
  template <class Element>
  __device__ static Element* address_of(const MatrixView& matrix, int64_t row) {
    return static_cast<Element*>(matrix.data) + row * matrix.row_stride;
  }

  const AddNormOp& op_;
  const AddNormOp::Arguments& arguments_;
  int hidden_;
};

}  // namespace nybble::cuda
