// A thread quantises one block, with the activation before it if that is fused. The first thread blocks of
// the grid clear the rows of scales that are padding.
#include <cuda_fp8.h>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/quantize/activation.cuh"
#include "nybble/backends/cuda/quantize/blocks.cuh"
#include "nybble/formats/e2m1_word.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

struct Parameters {
  MatrixView input;
  QuantizedMatrix output;
  int input_blocks;   // of a row; the output's others are zeros
  int scale_columns;  // with their padding
  int clearing_blocks;
};

__device__ void clear_padding(const QuantizedMatrix& output, int64_t scale_row, int scale_columns) {
  if (scale_row >= output.view.scale_rows || !output.is_padding(scale_row)) return;
  for (int block = 0; block < scale_columns; ++block) output.scale(scale_row, block) = 0;
}

template <BlockFormat kFormat>
__device__ void encode(Chunk chunk, float multiplier, uint32_t* words) {
#pragma unroll
  for (float& value : chunk.values) value = __fmul_rn(value, multiplier);
  if constexpr (kFormat == BlockFormat::kMxfp8) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const float* four = chunk.values + 4 * word;
      words[word] = __nv_fp8x4_e4m3(float4{four[0], four[1], four[2], four[3]}).__x;
    }
  } else {
    words[0] = encode_e2m1_word(chunk.values);
  }
}

// Constructing it starts the loads.
template <BlockFormat kFormat, class Element, bool kActivates>
class BlockInput {
 public:
  __device__ BlockInput(const MatrixView& input, int64_t row, int block) {
    const Element* first = input.row<Element>(row) + block * block_size(kFormat);
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      values_[index] = PackedChunk<Element>::load(first + index * kChunkColumns);
      if (kActivates)
        up_[index] = PackedChunk<Element>::load(first + input.columns / 2 + index * kChunkColumns);
    }
  }

  // Returns the scale.
  __device__ uint8_t quantize(float global_scale, BlockCodes<kFormat>& codes) const {
    Chunk chunks[kChunks];
    float magnitude = 0;
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      chunks[index] = (kActivates ? silu_and_mul(values_[index], up_[index]) : values_[index]).unpack();
#pragma unroll
      for (const float value : chunks[index].values) magnitude = at_least(magnitude, fabsf(value));
    }
    const BlockScale scale = choose_scale(kFormat, magnitude, global_scale);
#pragma unroll
    for (int index = 0; index < kChunks; ++index)
      encode<kFormat>(chunks[index], scale.multiplier, codes.words[index]);
    return scale.code;
  }

 private:
  static constexpr int kChunks = BlockCodes<kFormat>::kChunks;
  PackedChunk<Element> values_[kChunks];
  PackedChunk<Element> up_[kChunks];
};

template <BlockFormat kFormat, class Element, bool kActivates>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const __grid_constant__ Parameters parameters) {
  QuantizedMatrix output = parameters.output;
  output.shape.format = kFormat;  // as a constant, it turns divisions into shifts
  const int64_t index = (int64_t{blockIdx.x} - parameters.clearing_blocks) * kThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (index < 0) return clear_padding(output, ~index, parameters.scale_columns);

  const int64_t row = index / parameters.scale_columns;
  const auto block = static_cast<int>(index % parameters.scale_columns);
  if (row >= output.rows) return;
  const BlockInput<kFormat, Element, kActivates> input(parameters.input, row,
                                                       min(block, parameters.input_blocks - 1));
  const RowScales scales = output.scales_of(row);
  BlockCodes<kFormat> codes;
  const uint8_t scale = input.quantize(scales.global_scale, codes);
  const bool has_values = block < parameters.input_blocks && scales.scale_row >= 0;
  if (scales.scale_row >= 0) output.scale(scales.scale_row, block) = has_values ? scale : 0;
  if (block < output.shape.blocks())
    output.codes<kFormat>(row, block) = has_values ? codes : BlockCodes<kFormat>{};
}

}  // namespace

void launch_quantize(const QuantizeOp& op, const QuantizeOp::Arguments& arguments,
                     const LaunchContext& context) {
  const Parameters parameters{
      .input = arguments.input,
      .output = {op.shape, arguments.output, arguments.tokens()},
      .input_blocks = static_cast<int>(op.width() / block_size(op.shape.format)),
      .scale_columns = static_cast<int>(op.shape.scale_columns()),
      .clearing_blocks = static_cast<int>(ceil_div(arguments.output.scale_rows, kThreads))};
  const dim3 blocks(parameters.clearing_blocks +
                    ceil_div(arguments.tokens() * parameters.scale_columns, kThreads));
  with_format_and_element(op.shape.format, op.dtype,
                          [&]<BlockFormat kFormat, class Element>(FormatConstant<kFormat>, Element) {
                            launch(op.silu_and_mul ? quantize_kernel<kFormat, Element, true>
                                                   : quantize_kernel<kFormat, Element, false>,
                                   {blocks, kThreads}, context, parameters);
                          });
}

}  // namespace nybble::cuda
