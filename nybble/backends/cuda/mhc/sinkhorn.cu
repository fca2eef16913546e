// The middle of pre by itself: a thread for each token.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/mhc/mixing.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda::mhc {
namespace {

constexpr int kThreads = 64;

__global__ void __launch_bounds__(kThreads)
    sinkhorn_kernel(const MhcSettings settings, const __grid_constant__ MhcSinkhornOp::Arguments arguments) {
  const int64_t token = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (token >= arguments.mixes.rows) return;
  const float* mixes = arguments.mixes.row<float>(token);
  store_mixing(settings, mixes, arguments.scales, arguments.bases, arguments.mixing, token);
  nybble::mhc::pre_weights(settings, mixes, arguments.scales, arguments.bases,
                           arguments.pre.row<float>(token));
}

}  // namespace

void launch_sinkhorn(const MhcSinkhornOp& op, const MhcSinkhornOp::Arguments& arguments,
                     const LaunchContext& context) {
  launch(sinkhorn_kernel, {dim3(ceil_div(arguments.tokens(), kThreads)), kThreads}, context, op.settings,
         arguments);
}

}  // namespace nybble::cuda::mhc
