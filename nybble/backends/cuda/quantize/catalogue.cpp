#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/quantize/launchers.h"

namespace nybble::cuda {
namespace {

template <class Op>
Assessment assess_blocks(const Op& op, int64_t tokens, const DeviceDescription& device) {
  return assess_one_pass(op.bytes(tokens), device);
}

Assessment assess_silu_and_mul(const SiluAndMulOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(op.bytes(tokens), device);
  assessment.reject_unless(op.columns % 8 == 0, "needs a width that is a multiple of 8, not ", op.columns);
  return assessment;
}

}  // namespace

void add_quantize_kernels(Catalogue& catalogue) {
  catalogue.add<SiluAndMulOp>(
      {"cuda_silu_and_mul", Backend::kCuda, {}, assess_silu_and_mul, NYBBLE_LAUNCHER(launch_silu_and_mul)});
  catalogue.add<QuantizeOp>(
      {"cuda_quantize", Backend::kCuda, {}, assess_blocks<QuantizeOp>, NYBBLE_LAUNCHER(launch_quantize)});
  catalogue.add<DequantizeOp>({"cuda_dequantize",
                               Backend::kCuda,
                               {},
                               assess_blocks<DequantizeOp>,
                               NYBBLE_LAUNCHER(launch_dequantize)});
}

}  // namespace nybble::cuda
