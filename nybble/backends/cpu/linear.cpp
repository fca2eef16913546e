#include <algorithm>
#include <array>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/panels.h"

namespace nybble::cpu {
namespace {

Assessment assess(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  const WeightShape& shape = op.weight;
  const double flops = 2.0 * static_cast<double>(tokens * shape.rows * shape.columns);
  Assessment assessment{
      .microseconds = roofline_microseconds(device, static_cast<double>(shape.bytes_per_expert()), flops),
      .workspace_bytes = PanelProducts::storage_bytes(shape, std::min(tokens, kTokensPerPass)),
      .precision = PanelProducts::precision(is_fp4(shape.format))};
  assess_activations(shape, assessment);
  assessment.reject_unless(op.groups == 1 || op.group_rows() % kTileRows == 0,
                           "needs groups of a multiple of ", kTileRows, " rows, not ", op.group_rows());
  return assessment;
}

void launch(const LinearOp& op, const LinearOp::Arguments& arguments, const LaunchContext& context) {
  if (op.norm) launch_add_norm(*op.norm, arguments.norm, context);
  // Groups of whole tiles lie as experts do.
  PackedWeight weight = arguments.weight;
  weight.shape.experts = op.groups;
  weight.shape.rows = op.group_rows();
  const int64_t columns = weight.shape.columns;
  const int64_t outputs = weight.shape.outputs();
  for (int64_t first = 0; first < arguments.tokens(); first += kTokensPerPass) {
    const int64_t tokens = std::min(kTokensPerPass, arguments.tokens() - first);
    std::array<Panel, ceil_div(kTokensPerPass, kPanelTokens)> panels;
    for (int64_t group = 0; group < op.groups; ++group) {
      const PanelProducts products(weight, op.activation,
                                   {panels.data(), cut_into_panels(group, 0, tokens, panels.data())},
                                   context.workspace);
      products.gather(arguments.input.slice_rows(first, tokens).slice_columns(group * columns, columns),
                      nullptr);
      products.write(arguments.output.slice_rows(first, tokens).slice_columns(group * outputs, outputs));
    }
  }
}

}  // namespace

Kernel<LinearOp> linear_kernel() { return {"avx2_linear", Backend::kCpu, {Feature::kAvx2}, assess, launch}; }

}  // namespace nybble::cpu
