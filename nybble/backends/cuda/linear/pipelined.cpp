// A linear layer on Hopper's pipeline.
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/product/cost.h"

namespace nybble::cuda {

void launch_pipelined_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context) {
  launch_dense_pipeline(
      {arguments.weight, arguments.input, arguments.output, group_strips(op)}, op.activation,
      plan_dense_pipeline(op.weight, false, arguments.tokens(), *context.device).tile_tokens, {}, context);
}

void launch_fp8_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                       const LaunchContext& context) {
  const Fp8Buffers fp8{.input = context.workspace,
                       .input_scales = reinterpret_cast<float*>(context.workspace +
                                                                fp8_scales_offset(op, arguments.tokens()))};
  launch_fp8_quantizer(arguments.input, fp8, context, static_cast<int>(op.groups));
  launch_dense_pipeline(
      {arguments.weight, arguments.input, arguments.output, group_strips(op)}, op.activation,
      plan_dense_pipeline(op.weight, true, arguments.tokens(), *context.device).tile_tokens, fp8, context);
}

}  // namespace nybble::cuda
