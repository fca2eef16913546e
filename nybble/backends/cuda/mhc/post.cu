// Post by itself: a thread for each chunk of a token's columns.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/mhc/streams.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda::mhc {
namespace {

constexpr int kThreads = 128;

// The grid is [tokens, parts of the columns].
__global__ void __launch_bounds__(kThreads)
    post_kernel(const __grid_constant__ MhcPostOp::Arguments arguments) {
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kChunkColumns;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (column >= arguments.layer_output.columns) return;
  Streams::load(arguments.residual, token, column)
      .after_post(PackedChunk<Bf16>::load(arguments.layer_output.row<Bf16>(token) + column),
                  [&](int target) { return TargetWeights::load(arguments.mixing, token, target); })
      .store(arguments.output, token, column);
}

}  // namespace

void launch_post(const MhcPostOp& op, const MhcPostOp::Arguments& arguments, const LaunchContext& context) {
  const dim3 blocks(arguments.tokens(), ceil_div(op.shape.hidden, kThreads * kChunkColumns));
  launch(post_kernel, {blocks, kThreads}, context, arguments);
}

}  // namespace nybble::cuda::mhc
