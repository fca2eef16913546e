// output[token] = Σ routing weight · expert output, over the token's slots in order, after any shared
// expert that ran apart.
#include "nybble/backends/cuda/issue_loads.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/moe/shared_expert.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadColumns = 8;
constexpr int kSlotsAtOnce = 8;

// The product before this lets it start only once routing is complete, so it reads that before it waits.
template <class Element>
__global__ void __launch_bounds__(kThreads, 8) combine_kernel(const GroupedWorkspace workspace, int slots,
                                                              const SharedExpert shared, MatrixView output) {
  const auto columns = static_cast<int>(output.columns);
  const int row_blocks = ceil_div(columns, kThreads * kThreadColumns);
  const int64_t token = blockIdx.x / row_blocks;
  const int column = (blockIdx.x % row_blocks * kThreads + threadIdx.x) * kThreadColumns;
  const bool inside = column < columns;
  const int64_t own_assignment = token * slots + min(lane_index(), slots - 1);
  const int own_position = lane_index() < slots ? __ldcg(workspace.positions + own_assignment) : -1;
  const float own_weight = __ldcg(workspace.routing_weights + own_assignment);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const Element* rows = static_cast<const Element*>(workspace.expert_outputs.data) + (inside ? column : 0);
  float4 sums[2] = {};
  if (shared.output != nullptr && inside) {
    const uint4 values =
        __ldcg(reinterpret_cast<const uint4*>(shared.output + token * shared.output_stride + column));
    const float weight = shared.weight(token);
    add_scaled(sums[0], weight, unpack<Element>(values.x, values.y));
    add_scaled(sums[1], weight, unpack<Element>(values.z, values.w));
  }
  for (int first_slot = 0; first_slot < slots; first_slot += kSlotsAtOnce) {
    uint4 values[kSlotsAtOnce] = {};
#pragma unroll
    for (int index = 0; index < kSlotsAtOnce; ++index) {
      const int position = __shfl_sync(kAllLanes, own_position, first_slot + index);
      if (position >= 0)
        values[index] = __ldcs(reinterpret_cast<const uint4*>(rows + int64_t{position} * columns));
    }
    finish_issuing_loads();
#pragma unroll
    for (int index = 0; index < kSlotsAtOnce; ++index) {
      const float weight = __shfl_sync(kAllLanes, own_weight, first_slot + index);
      add_scaled(sums[0], weight, unpack<Element>(values[index].x, values[index].y));
      add_scaled(sums[1], weight, unpack<Element>(values[index].z, values[index].w));
    }
  }
  if (!inside) return;
  *reinterpret_cast<uint4*>(static_cast<Element*>(output.data) + token * output.row_stride + column) = {
      pack<Element>(sums[0].x, sums[0].y), pack<Element>(sums[0].z, sums[0].w),
      pack<Element>(sums[1].x, sums[1].y), pack<Element>(sums[1].z, sums[1].w)};
}

}  // namespace

void launch_combine(const MoeOp& op, const MoeOp::Arguments& arguments, const GroupedWorkspace& workspace,
                    const LaunchContext& context) {
  const MatrixView& output = arguments.output;
  launch(output.dtype == DType::kFloat16 ? combine_kernel<Fp16> : combine_kernel<Bf16>,
         {dim3(output.rows * ceil_div(op.hidden(), kThreads * kThreadColumns)), kThreads}, context, workspace,
         op.slots(), SharedExpert::of(arguments), output);
}

}  // namespace nybble::cuda
