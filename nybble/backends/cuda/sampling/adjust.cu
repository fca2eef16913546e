// Bias and penalties change few logits of a row. They are applied in place and undone after the draw.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/sampling/row.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 1024;  // each entry waits for two loads in turn, and a prompt may have thousands

// A thread changes only the entries that it goes on to apply.
__device__ void count_latest_draw(AdjustedToken* entries, int count, int32_t token) {
  bool found = false;
  for (int index = threadIdx.x; index < count; index += kThreads) {
    if (entries[index].token != token) continue;
    entries[index].count_output();
    found = true;
  }
  if (__syncthreads_or(found) == 0 && threadIdx.x == (count - 1) % kThreads) entries[count - 1] = {token, 1};
}

__global__ void __launch_bounds__(kThreads) adjust_logits_kernel(const SampleOp::Arguments arguments) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const AdjustmentRow row = arguments.adjustments[blockIdx.x];
  AdjustedToken* entries = arguments.adjusted_tokens + row.first;
  if (row.latest_draw >= 0) count_latest_draw(entries, row.count, arguments.token_ids[row.latest_draw]);
  for (int index = threadIdx.x; index < row.count; index += kThreads) {
    row.penalties.adjust(row_logits(arguments), entries[index]);
  }
}

__global__ void __launch_bounds__(kThreads) restore_logits_kernel(const SampleOp::Arguments arguments) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const AdjustmentRow row = arguments.adjustments[blockIdx.x];
  for (int index = threadIdx.x; index < row.count; index += kThreads) {
    arguments.adjusted_tokens[row.first + index].restore(row_logits(arguments));
  }
}

}  // namespace

void launch_adjustment(const SampleOp::Arguments& arguments, const LaunchContext& context) {
  launch(adjust_logits_kernel, {dim3(arguments.tokens()), kThreads}, context, arguments);
}

void launch_restoration(const SampleOp::Arguments& arguments, const LaunchContext& context) {
  launch(restore_logits_kernel, {dim3(arguments.tokens()), kThreads}, context, arguments);
}

}  // namespace nybble::cuda
