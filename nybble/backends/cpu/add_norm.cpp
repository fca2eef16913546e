#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/backends/host/residual.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

Assessment assess(const AddNormOp& op, int64_t tokens, const DeviceDescription& device) {
  const auto bytes = static_cast<double>(4 * tokens * op.hidden * size_of(DType::kFloat32));
  return {.microseconds = roofline_microseconds(device, bytes, 0), .precision = "float32"};
}

}  // namespace

void launch_add_norm(const AddNormOp& op, const AddNormOp::Arguments& arguments, const LaunchContext&) {
  parallel_for(arguments.tokens(), items_per_task(op.hidden), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = arguments.selected_rows != nullptr ? arguments.selected_rows[token] : token;
      float* residual = host::place_for_sum(arguments, row);
      if (arguments.update.data != nullptr)
        add_scaled(residual, arguments.update.row<float>(row), op.update_scale, op.hidden);
      rms_normalize(residual, arguments.weight, op.epsilon, arguments.output.row<float>(token), op.hidden);
    }
  });
}

Kernel<AddNormOp> add_norm_kernel() {
  return {"avx2_add_norm", Backend::kCpu, {Feature::kAvx2}, assess, launch_add_norm};
}

}  // namespace nybble::cpu
