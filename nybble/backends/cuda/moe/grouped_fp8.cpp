// The MoE layer on FP8 mma.sync. The activation's result stays in float32 until it is quantised.
#include "nybble/backends/cuda/moe/launchers.h"

namespace nybble::cuda {

template <int kTokens>
void launch_grouped_fp8_moe(const MoeOp& op, const MoeOp::Arguments& arguments,
                            const LaunchContext& context) {
  const Fp8Workspace workspace(op, arguments.tokens(), kTokens, context.workspace);
  const GroupedWorkspace& grouped = workspace.grouped;
  const Fp8Rows input{grouped.fp8.input, grouped.fp8.input_scales, static_cast<int>(op.hidden()), 1};

  launch_fp8_quantizer(arguments.input, grouped.fp8, context);
  launch_routing(op, arguments, kTokens, grouped, context);
  launch_tiled_fp8_product<kTokens>({arguments.gate_up,
                                     input,
                                     workspace.unquantized,
                                     op.activation,
                                     {grouped.tiles, grouped.tile_count, grouped.source_rows},
                                     grouped.most_tiles},
                                    context);
  launch_fp8_block_quantizer(workspace.unquantized, workspace.activated, context);
  launch_tiled_fp8_product<kTokens>({arguments.down,
                                     workspace.activated,
                                     grouped.expert_outputs,
                                     {},
                                     {grouped.tiles, grouped.tile_count},
                                     grouped.most_tiles},
                                    context);
  launch_combine(op, arguments, grouped, context);
}

template void launch_grouped_fp8_moe<16>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);
template void launch_grouped_fp8_moe<64>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
