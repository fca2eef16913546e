// The residual addition and RMSNorm in one pass: one block for each token.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"
#include "nybble/backends/cuda/rowwise/norm_row.cuh"

namespace nybble::cuda {
namespace {

constexpr int64_t kMostThreads = 512;

__global__ void __launch_bounds__(kMostThreads, 2)
    add_norm_kernel(const __grid_constant__ AddNormOp op,
                    const __grid_constant__ AddNormOp::Arguments arguments) {
  const NormRow row(op, arguments);
  ptx::let_next_kernel_start();
  if (blockIdx.x == 0) row.prefetch_weights();
  ptx::wait_for_previous_kernel();
  row.write(blockIdx.x);
}

}  // namespace

void launch_add_norm(const AddNormOp& op, const AddNormOp::Arguments& arguments,
                     const LaunchContext& context) {
  const auto threads = static_cast<int>(std::min(round_up(op.hidden / 8, 32), kMostThreads));
  launch(add_norm_kernel, {dim3(arguments.tokens()), threads, norm_shared_bytes(op)}, context, op, arguments);
}

}  // namespace nybble::cuda
