// Where a quantised matrix keeps each block's codes and scale.
#pragma once

#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/quantize/launchers.h"

namespace nybble::cuda {

template <BlockFormat kFormat>
using FormatConstant = std::integral_constant<BlockFormat, kFormat>;

// Calls `use` with a FormatConstant, and a value of the Element for `dtype`.
template <class Use>
void with_format_and_element(BlockFormat format, DType dtype, Use use) {
  with_element(dtype, [&](auto element) {
    if (format == BlockFormat::kNvfp4) return use(FormatConstant<BlockFormat::kNvfp4>{}, element);
    if (format == BlockFormat::kMxfp4) return use(FormatConstant<BlockFormat::kMxfp4>{}, element);
    return use(FormatConstant<BlockFormat::kMxfp8>{}, element);
  });
}

template <BlockFormat kFormat>
struct alignas(kFormat == BlockFormat::kNvfp4 ? 8 : 16) BlockCodes {
  static constexpr int kChunks = block_size(kFormat) / kChunkColumns;
  static constexpr int kChunkWords = code_bytes(kFormat, kChunkColumns) / 4;
  uint32_t words[kChunks][kChunkWords] = {};
};

struct RowScales {
  int64_t scale_row = -1;  // -1 for a row of no expert
  float global_scale = 1;
};

// The offsets are in device memory, where no error can be raised. Wrong ones give wrong results, but never an
// address outside the matrix.
struct QuantizedMatrix {
  BlockScaledShape shape;
  BlockScaledView view;
  int64_t rows;
  float global_scale = 1;  // if the view has none

  template <BlockFormat kFormat>
  __device__ BlockCodes<kFormat>& codes(int64_t row, int block) const {
    return reinterpret_cast<BlockCodes<kFormat>*>(
        view.codes)[row * (shape.columns / block_size(kFormat)) + block];
  }

  __device__ uint8_t& scale(int64_t scale_row, int block) const {
    return view.scales[shape.scale_offset(scale_row, block)];
  }

  __device__ RowScales scales_of(int64_t row) const {
    int expert = 0;
    if (shape.experts > 0) {
      expert = last_start_by(view.expert_offsets, row);
      if (expert == shape.experts) return {};
      row += int64_t{view.blockscale_offsets[expert]} - view.expert_offsets[expert];
      if (row < 0 || row >= view.scale_rows) return {};
    }
    return {row, view.global_scales != nullptr ? view.global_scales[expert] : global_scale};
  }

  __device__ bool is_padding(int64_t scale_row) const {
    if (shape.experts == 0) return scale_row >= rows;
    const int expert = last_start_by(view.blockscale_offsets, scale_row);
    if (expert == shape.experts) return true;
    const int64_t row = view.expert_offsets[expert] + scale_row - view.blockscale_offsets[expert];
    return row < view.expert_offsets[expert] || row >= view.expert_offsets[expert + 1];
  }

 private:
  // The last of starts[0 … experts] that is at most `row`.
  __device__ int last_start_by(const int32_t* starts, int64_t row) const {
    unsigned first = 0;
    for (auto count = static_cast<unsigned>(shape.experts) + 1; count > 1; count -= count / 2) {
      if (starts[first + count / 2] <= row) first += count / 2;
    }
    return first;
  }
};

}  // namespace nybble::cuda
