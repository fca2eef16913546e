// A packed weight as kernels take it, and what is left to do to a row once its sum is complete.
#pragma once

#include <algorithm>
#include <cmath>

#include "nybble/backends/cuda/warp.cuh"
#include "nybble/backends/cuda/weights/layout.h"
#include "nybble/ops/activation.h"

namespace nybble::cuda {

// MXFP4 scales are normally shifted up until the greatest is 2^127, so that one multiplication both applies a
// scale and undoes the 2^-126 of code_word.h. Far smaller scales would then underflow.
inline bool has_wide_exponents(const PackedWeight& weight, DType input) {
  constexpr int kWidestBFloat16Span = 64;
  constexpr int kWidestFloat16Span = 24;
  if (is_native_fp4(weight.shape.activations)) return true;  // such weights are never shifted
  return weight.exponents.span() > (input == DType::kFloat16 ? kWidestFloat16Span : kWidestBFloat16Span);
}

// value = sum · factor + bias
struct RowFinish {
  float factor;
  float bias;

  __device__ float operator()(float sum) const { return fmaf(sum, factor, bias); }
};

struct WeightView {
  StripGeometry geometry;
  const std::byte* tiles = nullptr;
  const float* row_factors = nullptr;  // NVFP4 and FP8 only; other formats use `factor`
  const float* bias = nullptr;
  float factor = 1;
  int greatest_exponent = 0;    // MXFP4 only: its greatest UE8M0 byte
  uint32_t exponent_shift = 0;  // MXFP4 only: added to a pair of bf16 scales

  static WeightView of(const PackedWeight& weight, DType input = DType::kBFloat16) {
    WeightView view{.geometry = StripGeometry::of(weight.shape), .tiles = weight.data, .bias = weight.bias};
    if (has_row_factors(weight.shape.format)) {
      view.row_factors = reinterpret_cast<const float*>(weight.data + row_factors_offset(weight.shape));
    } else if (weight.shape.format == WeightFormat::kMxfp4 && !has_wide_exponents(weight, input)) {
      view.greatest_exponent = weight.exponents.greatest;
      view.exponent_shift = (254U - weight.exponents.greatest) * 0x00800080U;
      view.factor = std::ldexp(1.0F, weight.exponents.greatest - 128);
    }
    return view;
  }

  __device__ const std::byte* strip(int expert, int index) const {
    return tiles + geometry.strip_offset(expert, index);
  }

  __device__ RowFinish row_finish(int expert, RowPlace place) const {
    RowFinish finish{factor, 0};
    const int output = geometry.output_of(place);
    if (output >= geometry.outputs) return finish;
    if (row_factors != nullptr) finish.factor = __ldg(row_factors + geometry.row_factor_index(expert, place));
    const int64_t projection = geometry.gated ? 2 * expert + place.half : expert;
    if (bias != nullptr) finish.bias = __ldg(bias + projection * geometry.outputs + output);
    return finish;
  }
};

// Where a product's results go: row `token` of a matrix of float32, or of the type of its input.
struct OutputView {
  void* data;
  int64_t row_stride;
  bool is_float32;

  static OutputView of(const MatrixView& matrix) {
    return {matrix.data, matrix.row_stride, matrix.dtype == DType::kFloat32};
  }

  template <class Element>
  __device__ void store(int64_t token, int column, float value) const {
    if (is_float32) {
      static_cast<float*>(data)[token * row_stride + column] = value;
    } else {
      static_cast<Element*>(data)[token * row_stride + column] = Element(value);
    }
  }
};

// Calls use(token, low sum, high sum) for this lane's share of the first `tokens` columns of a row of C
// operands.
template <int kGroups, class Use>
__device__ __forceinline__ void for_each_token(int tokens, const float (&sums)[kGroups][4], Use use) {
#pragma unroll
  for (int index = 0; index < 2 * kGroups; ++index) {
    const int token = index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
    if (token < tokens) use(token, sums[index / 2][index % 2], sums[index / 2][2 + index % 2]);
  }
}

// GatedActivation, in the fewest instructions.
__device__ inline float activated(GatedActivation activation, float gate, float up) {
  gate = at_most(gate, activation.limit);
  up = at_least(at_most(up, activation.limit), -activation.limit);
  const float sigmoid = fast_reciprocal(1 + fast_exp2(gate * (-activation.sharpness * kLog2E)));
  return gate * sigmoid * (up + activation.up_offset);
}

// Finishes and stores the two rows of a strip that one lane holds. Construct it early: it starts the loads of
// the rows' factors and biases.
template <class Element>
class RowPairWriter {
 public:
  __device__ RowPairWriter(const WeightView& weight, int expert, int strip, int group = lane_index() / 4)
      : low_(weight.row_finish(expert, {strip, 0, group})),
        high_(weight.row_finish(expert, {strip, 1, group})),
        column_(weight.geometry.output_of({strip, 0, group})) {}

  __device__ RowFinish finish(int half) const { return half == 0 ? low_ : high_; }

  __device__ float activate(GatedActivation activation, float gate_sum, float up_sum) const {
    return activated(activation, low_(gate_sum), high_(up_sum));
  }

  __device__ void store(const StripGeometry& geometry, GatedActivation activation, const OutputView& output,
                        int64_t token, float low_sum, float high_sum) const {
    if (column_ >= geometry.outputs) return;
    output.store<Element>(token, column_,
                          geometry.gated ? activate(activation, low_sum, high_sum) : low_(low_sum));
    if (!geometry.gated && column_ + 8 < geometry.outputs)
      output.store<Element>(token, column_ + 8, high_(high_sum));
  }

  // The first `tokens` columns of a row of C operands, to output rows from `first_row` on.
  template <int kGroups>
  __device__ __forceinline__ void store_tokens(const StripGeometry& geometry, GatedActivation activation,
                                               const OutputView& output, int first_row, int tokens,
                                               const float (&sums)[kGroups][4]) const {
    for_each_token(tokens, sums, [&](int token, float low_sum, float high_sum) {
      store(geometry, activation, output, first_row + token, low_sum, high_sum);
    });
  }

  // A gated weight's sums without the activation: the gate half of a row, and then its up half.
  __device__ void store_sides(const StripGeometry& geometry, const OutputView& output, int64_t token,
                              float gate_sum, float up_sum) const {
    if (column_ >= geometry.outputs) return;
    output.store<Element>(token, column_, low_(gate_sum));
    output.store<Element>(token, geometry.outputs + column_, high_(up_sum));
  }

 private:
  RowFinish low_;
  RowFinish high_;
  int column_;
};

}  // namespace nybble::cuda
