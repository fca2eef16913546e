// The MoE layer on Hopper's pipeline: routing, both products in one launch, and the combine.
#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/pipeline/launchers.h"

namespace nybble::cuda {

template <bool kFp8>
void launch_pipelined_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const GroupedWorkspace workspace(op, arguments.tokens(), kItemTokens, context.workspace,
                                   arguments.input.dtype);
  const PipelineProduct gate_up{arguments.gate_up, arguments.input, workspace.activated};
  const PipelineProduct down{arguments.down, workspace.activated, workspace.expert_outputs};
  const GroupedTokens tokens{workspace.tiles, workspace.tile_count, workspace.source_rows, workspace.counters,
                             takes_most_experts(op, arguments.tokens())};
  if constexpr (kFp8) launch_fp8_quantizer(arguments.input, workspace.fp8, context);
  launch_routing(op, arguments, kItemTokens, workspace, context);
  if constexpr (kFp8) {
    launch_fp8_pipeline(gate_up, down, op.activation, tokens, workspace.fp8, context);
  } else {
    launch_grouped_pipeline(gate_up, down, op.activation, tokens, context);
  }
  launch_combine(op, arguments, workspace, context);
}

template void launch_pipelined_moe<false>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);
template void launch_pipelined_moe<true>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
