// The activation by itself: a thread for each chunk of the output.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/quantize/activation.cuh"
#include "nybble/backends/cuda/quantize/launchers.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

template <class Element>
__global__ void __launch_bounds__(kThreads)
    silu_and_mul_kernel(const MatrixView input, const MatrixView output, float limit) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kChunkColumns;
  const int64_t row = first / output.columns;
  const int64_t column = first % output.columns;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= output.rows) return;
  const Element* gate = input.row<Element>(row) + column;
  Chunk gates = PackedChunk<Element>::load(gate).unpack();
  Chunk ups = PackedChunk<Element>::load(gate + output.columns).unpack();
#pragma unroll
  for (int index = 0; index < kChunkColumns; ++index) {
    gates.values[index] = at_most(gates.values[index], limit);
    ups.values[index] = at_least(at_most(ups.values[index], limit), -limit);
  }
  silu_and_mul<Element>(gates, ups).store(output.row<Element>(row) + column);
}

}  // namespace

void launch_silu_and_mul(const SiluAndMulOp& op, const SiluAndMulOp::Arguments& arguments,
                         const LaunchContext& context) {
  const dim3 blocks(ceil_div(arguments.tokens() * op.columns, kThreads * kChunkColumns));
  with_element(op.dtype, [&]<class Element>(Element) {
    launch(silu_and_mul_kernel<Element>, {blocks, kThreads}, context, arguments.input, arguments.output,
           op.limit);
  });
}

}  // namespace nybble::cuda
