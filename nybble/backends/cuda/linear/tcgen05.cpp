// A linear layer on CUTLASS's grouped GEMM.
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/tcgen05/launchers.h"

namespace nybble::cuda {

void launch_tcgen05_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                           const LaunchContext& context) {
  const int64_t tokens = arguments.tokens();
  const int64_t columns = op.weight.columns;
  WorkspaceParts parts{context.workspace};
  Tcgen05Product product = Tcgen05Product::take_dense(parts, op.weight, tokens, op.groups, *context.device);
  product.weight = arguments.weight;

  launch_group_description(product, nullptr, {}, context);
  BlockScaledView input = product.input;
  for (int64_t group = 0; group < op.groups; ++group) {
    launch_native_quantizer(arguments.input.slice_columns(group * columns, columns), arguments.weight,
                            product.input_shape, input, context);
    input.codes += tokens * product.input_shape.row_bytes();
    input.scales += input.scale_rows * product.input_shape.scale_columns();
  }
  launch_tcgen05_product(product, context);
  launch_finish_rows(product, {}, op.activation, arguments.output, context);
}

}  // namespace nybble::cuda
