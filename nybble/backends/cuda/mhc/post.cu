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
  const auto hidden = static_cast<int>(arguments.layer_output.columns);
  if (column >= hidden) return;
  TargetWeights weights[kMhcStreams];
#pragma unroll
  for (int pair = 0; pair < kMhcPairs; ++pair) {
    TargetWeights& target = weights[pair % kMhcStreams];
    target.post = arguments.mixing.post.row<float>(token)[pair % kMhcStreams];
    target.sources[pair / kMhcStreams] = arguments.mixing.combination.row<float>(token)[pair];
  }
  Streams::load(arguments.residual.row<Bf16>(token) + column, hidden)
      .after_post(PackedChunk<Bf16>::load(arguments.layer_output.row<Bf16>(token) + column), weights)
      .store(arguments.output.row<Bf16>(token) + column, hidden);
}

}  // namespace

void launch_post(const MhcPostOp& op, const MhcPostOp::Arguments& arguments, const LaunchContext& context) {
  const dim3 blocks(arguments.tokens(), ceil_div(op.shape.hidden, kThreads * kChunkColumns));
  launch(post_kernel, {blocks, kThreads}, context, arguments);
}

}  // namespace nybble::cuda::mhc
