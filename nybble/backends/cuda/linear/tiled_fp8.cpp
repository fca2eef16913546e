// A linear layer on FP8 mma.sync.
#include "nybble/backends/cuda/fp8/launchers.h"
#include "nybble/backends/cuda/linear/launchers.h"

namespace nybble::cuda {

template <int kTokens>
void launch_tiled_fp8_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context) {
  WorkspaceParts parts{context.workspace};
  const Fp8Rows input = Fp8Rows::take(parts, op.groups * arguments.tokens(), op.weight.columns);
  launch_fp8_quantizer(arguments.input, {input.codes, input.scales}, context, static_cast<int>(op.groups));
  launch_tiled_fp8_product<kTokens>({.weight = arguments.weight,
                                     .input = input,
                                     .output = arguments.output,
                                     .activation = op.activation,
                                     .group_strips = group_strips(op)},
                                    context);
}

template void launch_tiled_fp8_linear<16>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_tiled_fp8_linear<64>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
