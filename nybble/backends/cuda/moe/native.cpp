// The MoE layer on block-scaled tensor cores. Each product follows a quantiser, and a plain SiLU is fused
// into the second of those. Any other activation ends the first product.
#include "nybble/backends/cuda/moe/launchers.h"

namespace nybble::cuda {

template <int kTokens>
void launch_native_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const BlockScaledWorkspace workspace(op, arguments.tokens(), kTokens, context.workspace);
  const GroupedWorkspace& grouped = workspace.grouped;

  launch_native_quantizer(arguments.input, arguments.gate_up, workspace.input.shape, workspace.input.view,
                          context);
  launch_routing(op, arguments, kTokens, grouped, context);
  launch_native_product<kTokens>({.weight = arguments.gate_up,
                                  .input = workspace.input,
                                  .output = workspace.between,
                                  .activation = op.activation,
                                  .grouped = {grouped.tiles, grouped.tile_count, grouped.source_rows},
                                  .most_tiles = grouped.most_tiles},
                                 context);
  launch_native_quantizer(workspace.between, arguments.down, workspace.activated.shape,
                          workspace.activated.view, context);
  launch_native_product<kTokens>({.weight = arguments.down,
                                  .input = workspace.activated,
                                  .output = grouped.expert_outputs,
                                  .grouped = {grouped.tiles, grouped.tile_count},
                                  .most_tiles = grouped.most_tiles},
                                 context);
  launch_combine(op, arguments, grouped, context);
}

template void launch_native_moe<16>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);
template void launch_native_moe<64>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
