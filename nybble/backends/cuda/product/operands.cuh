#pragma once

#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {

// What the parameters of a product on 16-bit input start with.
struct ProductOperands {
  WeightView weight;
  const Bits16* input;
  int64_t input_stride;
  OutputView output;
  GatedActivation activation;

  static ProductOperands of(const PackedWeight& weight, const MatrixView& input, const MatrixView& output,
                            GatedActivation activation) {
    return {WeightView::of(weight, input.dtype), input.row<Bits16>(0), input.row_stride,
            OutputView::of(output), activation};
  }
};

}  // namespace nybble::cuda
