// A thread restores one block.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/quantize/blocks.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

template <BlockFormat kFormat>
__device__ Chunk decode(const uint32_t* words, float step, DType dtype) {
  Chunk chunk;
#pragma unroll
  for (int index = 0; index < kChunkColumns; ++index) {
    const float code = kFormat == BlockFormat::kMxfp8 ? E4M3::decode(words[index / 4] >> index % 4 * 8 & 255)
                                                      : E2M1::decode(words[0] >> index * 4 & 15);
    chunk.values[index] = saturate(code * step, dtype);
  }
  return chunk;
}

template <BlockFormat kFormat, class Element>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ QuantizedMatrix input, const MatrixView output) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row_blocks = output.columns / block_size(kFormat);
  const int64_t row = index / row_blocks;
  const auto block = static_cast<int>(index % row_blocks);
  ptx::wait_for_previous_kernel();  // the next may not start early: this result could be its weights
  if (row >= output.rows) return;

  const RowScales scales = input.scales_of(row);
  BlockCodes<kFormat> codes;
  float step = 0;
  if (scales.scale_row >= 0) {
    codes = input.codes<kFormat>(row, block);
    step = block_step(kFormat, input.scale(scales.scale_row, block), scales.global_scale);
  }
  Element* target = output.row<Element>(row) + block * block_size(kFormat);
#pragma unroll
  for (int chunk = 0; chunk < BlockCodes<kFormat>::kChunks; ++chunk) {
    PackedChunk<Element>::of(decode<kFormat>(codes.words[chunk], step, output.dtype))
        .store(target + chunk * kChunkColumns);
  }
}

}  // namespace

void launch_dequantize(const DequantizeOp& op, const DequantizeOp::Arguments& arguments,
                       const LaunchContext& context) {
  const dim3 blocks(ceil_div(arguments.tokens() * op.shape.blocks(), kThreads));
  with_format_and_element(
      op.shape.format, op.dtype, [&]<BlockFormat kFormat, class Element>(FormatConstant<kFormat>, Element) {
        launch(dequantize_kernel<kFormat, Element>, {blocks, kThreads}, context,
               QuantizedMatrix{op.shape, arguments.input, arguments.tokens()}, arguments.output);
      });
}

}  // namespace nybble::cuda
