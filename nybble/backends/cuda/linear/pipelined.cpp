// A linear layer on Hopper's pipeline.
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/product/cost.h"

namespace nybble::cuda {

void launch_pipelined_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context) {
  launch_dense_pipeline({arguments.weight, arguments.input, arguments.output}, op.activation,
                        plan_dense_pipeline(op.weight, arguments.tokens(), *context.device).tile_tokens,
                        context);
}

}  // namespace nybble::cuda
