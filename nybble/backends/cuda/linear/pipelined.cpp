// A linear layer on Hopper's pipeline.
#include "nybble/backends/cuda/fp8/launchers.h"
#include "nybble/backends/cuda/linear/launchers.h"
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
  WorkspaceParts parts{context.workspace};
  const Fp8Rows input = Fp8Rows::take(parts, op.groups * arguments.tokens(), op.weight.columns);
  const Fp8Buffers fp8{input.codes, input.scales};
  launch_fp8_quantizer(arguments.input, fp8, context, static_cast<int>(op.groups));
  launch_dense_pipeline(
      {arguments.weight, arguments.input, arguments.output, group_strips(op)}, op.activation,
      plan_dense_pipeline(op.weight, true, arguments.tokens(), *context.device).tile_tokens, fp8, context);
}

}  // namespace nybble::cuda
