// The MoE layer on CUTLASS's grouped GEMM. A plain SiLU is fused into the second quantiser. Any other
// activation is applied as the first product's sums are finished.
#include "nybble/backends/cuda/moe/launchers.h"

namespace nybble::cuda {

void launch_tcgen05_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  Tcgen05Workspace workspace(op, arguments.tokens(), *context.device, context.workspace);
  const GroupedWorkspace& grouped = workspace.grouped;
  const NativeRows& tokens = workspace.input;
  const MatrixView between = workspace.between;
  const Assignments assignments{grouped.experts, grouped.positions, op.slots()};
  Tcgen05Product& gate_up = workspace.gate_up;
  Tcgen05Product& down = workspace.down;
  gate_up.weight = arguments.gate_up;
  down.weight = arguments.down;

  launch_native_quantizer(arguments.input, gate_up.weight, tokens.shape, tokens.view, context);
  launch_routing(op, arguments, Tcgen05Workspace::kTileTokens, grouped, context);
  launch_group_description(gate_up, &down, workspace.groups, context);
  launch_gather_rows(tokens, assignments, workspace.groups.scale_shifts, gate_up, context);
  launch_tcgen05_product(gate_up, context);
  launch_finish_rows(gate_up, assignments, op.activation, between, context);
  launch_native_quantizer(between, down.weight, down.input_shape, down.input, context);
  launch_tcgen05_product(down, context);
  launch_finish_rows(down, assignments, {}, grouped.expert_outputs, context);
  launch_combine(op, arguments, grouped, context);
}

}  // namespace nybble::cuda
