// output[token] = Σ routing weight · expert output, over the token's slots in order.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    combine_kernel(const Bf16* expert_outputs, const float* routing_weights, int top_k, int hidden,
                   Bf16* output, int64_t output_stride) {
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (column >= hidden) return;
  float4 sum{};
#pragma unroll 8
  for (int slot = 0; slot < top_k; ++slot) {
    const int64_t assignment = token * top_k + slot;
    add_scaled(sum, routing_weights[assignment], load_4_bf16(expert_outputs + assignment * hidden + column));
  }
  store_4_bf16(output + token * output_stride + column, sum);
}

}  // namespace

void launch_combine(const MoeOp& op, const MatrixView& output, const GroupedWorkspace& workspace,
                    const LaunchContext& context) {
  launch(combine_kernel, {dim3(output.rows, ceil_div(op.hidden(), 4 * kThreads)), kThreads}, context,
         reinterpret_cast<const Bf16*>(context.workspace + workspace.expert_outputs),
         reinterpret_cast<const float*>(context.workspace + workspace.routing_weights), op.top_k,
         static_cast<int>(op.hidden()), output.row<Bf16>(0), output.row_stride);
}

}  // namespace nybble::cuda
