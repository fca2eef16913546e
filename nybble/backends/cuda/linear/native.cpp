// A linear layer on block-scaled tensor cores.
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/native/launchers.h"

namespace nybble::cuda {

template <int kTokens>
void launch_native_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context) {
  const int64_t tokens = arguments.tokens();
  const int64_t columns = op.weight.columns;
  WorkspaceParts parts{context.workspace};
  const NativeRows input(op.weight, op.groups * tokens, parts);
  for (int64_t group = 0; group < op.groups; ++group) {
    launch_native_quantizer(arguments.input.slice_columns(group * columns, columns), arguments.weight,
                            input.shape, input.slice(group * tokens, tokens).view, context);
  }
  launch_native_product<kTokens>({.weight = arguments.weight,
                                  .input = input,
                                  .output = arguments.output,
                                  .activation = op.activation,
                                  .group_strips = group_strips(op)},
                                 context);
}

template void launch_native_linear<16>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_native_linear<64>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
