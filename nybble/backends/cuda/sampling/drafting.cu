// The bookkeeping between a step's draws and a drafter's passes: one block for each run.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/sampling/launchers.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    accept_kernel(const __grid_constant__ AcceptOp::Arguments arguments) {
  const auto index = static_cast<int32_t>(blockIdx.x);
  ptx::wait_for_previous_kernel();
  if (threadIdx.x == kThreads - 1) arguments.settle(index);
  if (index >= arguments.drafting) return;
  for (int table = 0; table < arguments.tables; ++table) {
    for (int page = threadIdx.x; page < arguments.pages; page += kThreads)
      arguments.copy_page(index, table, page);
  }
}

// The strides and the width count 16 bytes.
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const GatherOp::Arguments arguments, int64_t input_stride, int64_t output_stride,
                  int width) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (column >= width) return;
  static_cast<uint4*>(arguments.output.data)[blockIdx.x * output_stride + column] =
      static_cast<const uint4*>(arguments.input.data)[arguments.row_of(blockIdx.x) * input_stride + column];
}

}  // namespace

void launch_accept(const AcceptOp& /*op*/, const AcceptOp::Arguments& arguments,
                   const LaunchContext& context) {
  launch(accept_kernel, {dim3(arguments.count), kThreads}, context, arguments);
}

void launch_gather(const GatherOp& op, const GatherOp::Arguments& arguments, const LaunchContext& context) {
  const int64_t elements = int64_t{sizeof(uint4)} / size_of(arguments.input.dtype);
  const auto width = static_cast<int>(op.width / elements);
  launch(gather_kernel, {dim3(arguments.tokens(), ceil_div(width, kThreads)), kThreads}, context, arguments,
         arguments.input.row_stride / elements, arguments.output.row_stride / elements, width);
}

}  // namespace nybble::cuda
