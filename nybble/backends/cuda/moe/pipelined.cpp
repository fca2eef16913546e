// The MoE layer on Hopper's pipeline: routing, both products in one launch, and the combine.
#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/pipeline/launchers.h"

namespace nybble::cuda {

void launch_pipelined_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const GroupedWorkspace workspace(op, arguments.tokens(), kItemTokens, context.workspace);
  launch_routing(op, arguments.router, kItemTokens, workspace, context);
  launch_grouped_pipeline({arguments.gate_up, arguments.input, workspace.activated},
                          {arguments.down, workspace.activated, workspace.expert_outputs}, op.activation,
                          {workspace.tiles, workspace.tile_count, workspace.source_rows, workspace.counters},
                          context);
  launch_combine(op, arguments.output, workspace, context);
}

}  // namespace nybble::cuda
