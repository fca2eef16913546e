// A thread quantises 32 columns of one row, with the activation before it if that is fused. The first thread
// blocks of the grid clear the rows of scales that are padding.
#include <cuda_fp8.h>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/quantize/activation.cuh"
#include "nybble/backends/cuda/quantize/blocks.cuh"
#include "nybble/formats/e2m1_word.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadColumns = 32;
constexpr int kRowThreads = 8;
constexpr int kRows = kThreads / kRowThreads;

struct Parameters {
  MatrixView input;
  QuantizedMatrix output;
  int input_blocks;   // of a row; the output's others are zeros
  int scale_columns;  // with their padding
  unsigned clearing_blocks;
  unsigned row_parts;  // each taken by a thread block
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
  BlockInput() = default;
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
      chunks[index] =
          (kActivates ? silu_and_mul<Element>(values_[index].unpack(), up_[index].unpack()) : values_[index])
              .unpack();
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
  constexpr int kBlocksOfThread = kThreadColumns / block_size(kFormat);
  QuantizedMatrix output = parameters.output;
  output.shape.format = kFormat;  // as a constant, it rounds divisions into shifts
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (blockIdx.x < parameters.clearing_blocks) {
    return clear_padding(output, int64_t{blockIdx.x} * kThreads + threadIdx.x, parameters.scale_columns);
  }

  const unsigned index = blockIdx.x - parameters.clearing_blocks;
  const int64_t row = int64_t{index / parameters.row_parts} * kRows + threadIdx.x / kRowThreads;
  const int first_block =
      index % parameters.row_parts * kRowThreads * kBlocksOfThread + threadIdx.x % kRowThreads;
  __builtin_assume(first_block >= 0);
  if (row >= output.rows) return;
  BlockInput<kFormat, Element, kActivates> inputs[kBlocksOfThread];
#pragma unroll
  for (int round = 0; round < kBlocksOfThread; ++round) {
    inputs[round] = {parameters.input, row,
                     min(first_block + round * kRowThreads, parameters.input_blocks - 1)};
  }
  const RowScales scales = output.scales_of(row);
  const bool has_expert = scales.scale_row >= 0;
  uint8_t* row_scales = &output.scale(has_expert ? scales.scale_row : 0, 0);
#pragma unroll
  for (int round = 0; round < kBlocksOfThread; ++round) {
    const int block = first_block + round * kRowThreads;
    if (block >= parameters.scale_columns) return;
    BlockCodes<kFormat> codes;
    uint8_t scale = 0;
    if (has_expert && block < parameters.input_blocks)
      scale = inputs[round].quantize(scales.global_scale, codes);
    if (has_expert) row_scales[output.shape.scale_offset(0, block)] = scale;
    if (block < output.shape.blocks()) output.codes<kFormat>(row, block) = codes;
  }
}

}  // namespace

void launch_quantize(const QuantizeOp& op, const QuantizeOp::Arguments& arguments,
                     const LaunchContext& context) {
  launch_quantize_under(1, op, arguments, context);
}

void launch_quantize_under(float global_scale, const QuantizeOp& op, const QuantizeOp::Arguments& arguments,
                           const LaunchContext& context) {
  const Parameters parameters{
      .input = arguments.input,
      .output = {op.shape, arguments.output, arguments.tokens(), global_scale},
      .input_blocks = static_cast<int>(op.width() / block_size(op.shape.format)),
      .scale_columns = static_cast<int>(op.shape.scale_columns()),
      .clearing_blocks = static_cast<unsigned>(ceil_div(arguments.output.scale_rows, kThreads)),
      .row_parts = static_cast<unsigned>(
          ceil_div(op.shape.scale_columns() * block_size(op.shape.format), kRowThreads * kThreadColumns))};
  const dim3 blocks(parameters.clearing_blocks + ceil_div(arguments.tokens(), kRows) * parameters.row_parts);
  with_format_and_element(
      op.shape.format, op.dtype, [&]<BlockFormat kFormat, class Element>(FormatConstant<kFormat>, Element) {
        launch(op.silu_and_mul ? quantize_kernel<kFormat, Element, true>
                               : quantize_kernel<kFormat, Element, false>,
               {.blocks = blocks, .threads = kThreads, .prefers_l1 = true}, context, parameters);
      });
}

}  // namespace nybble::cuda
