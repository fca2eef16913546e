// One block for each token and part. A row is read twice, the second time from the cache.
#include "nybble/backends/cuda/block_sum.cuh"
#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kMostThreads = 512;

__device__ Chunk load_sum(const JoinOp::Part& part, int64_t token, int column) {
  Chunk sum = load_chunk(part.input, token, column);
  if (part.added.data != nullptr) sum.add_scaled(1, load_chunk(part.added, token, column));
  return sum;
}

__global__ void __launch_bounds__(kMostThreads)
    join_kernel(int width, float epsilon, const __grid_constant__ JoinOp::Arguments arguments) {
  const JoinOp::Part& part = arguments.parts[blockIdx.y];
  const int64_t token = blockIdx.x;
  const int first = threadIdx.x * kChunkColumns;
  const int step = blockDim.x * kChunkColumns;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  float factor = 1;
  if (part.weight != nullptr) {
    float squares = 0;
    for (int column = first; column < width; column += step)
      squares += load_sum(part, token, column).sum_of_squares();
    factor = rsqrtf(block_sum(squares) / static_cast<float>(width) + epsilon);
  }
  for (int column = first; column < width; column += step) {
    Chunk values = load_sum(part, token, column);
    if (part.weight != nullptr) {
      const Chunk weights = PackedChunk<float>::load(part.weight + column).unpack();
#pragma unroll
      for (int index = 0; index < kChunkColumns; ++index)
        values.values[index] *= weights.values[index] * factor;
    }
    if (part.output.dtype == DType::kFloat32) {
      PackedChunk<float>::of(values).store(part.output.row<float>(token) + column);
    } else {
      PackedChunk<Bf16>::of(values).store(part.output.row<Bf16>(token) + column);
    }
  }
}

}  // namespace

void launch_join(const JoinOp& op, const JoinOp::Arguments& arguments, const LaunchContext& context) {
  const auto threads = static_cast<int>(std::min(round_up(op.width / kChunkColumns, 32), kMostThreads));
  launch(join_kernel, {dim3(arguments.tokens(), op.parts), threads}, context, static_cast<int>(op.width),
         op.epsilon, arguments);
}

}  // namespace nybble::cuda
