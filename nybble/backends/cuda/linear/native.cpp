// A linear layer on block-scaled tensor cores.
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/native/launchers.h"

namespace nybble::cuda {

template <int kTokens>
void launch_native_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context) {
  const NativeRows input(op.weight, arguments.tokens(), context.workspace);
  launch_native_quantizer(arguments.input, arguments.weight, input, context);
  launch_native_product<kTokens>({arguments.weight, input, arguments.output, op.activation}, context);
}

template void launch_native_linear<16>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_native_linear<64>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
