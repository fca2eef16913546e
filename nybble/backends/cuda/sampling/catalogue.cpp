#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/sampling/launchers.h"

namespace nybble::cuda {
namespace {

Assessment assess_sample(const SampleOp& op, int64_t tokens, const DeviceDescription& device) {
  return {.microseconds = roofline_microseconds(device, static_cast<double>(tokens * op.vocabulary * 4), 0),
          .shared_memory_bytes = 18 << 10,  // the histogram of top-k and top-p
          .workspace_bytes = sample_workspace_bytes(op, tokens),
          .precision = "float32"};
}

Assessment assess_accept(const AcceptOp& /*op*/, int64_t tokens, const DeviceDescription& device) {
  return assess_one_pass(AcceptOp::bytes(tokens), device);
}

Assessment assess_gather(const GatherOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(op.bytes(tokens), device);
  assessment.reject_unless(op.width % 8 == 0, "needs a width that is a multiple of 8, not ", op.width);
  return assessment;
}

}  // namespace

void add_sampling_kernels(Catalogue& catalogue) {
  catalogue.add<SampleOp>({"cuda_sample", Backend::kCuda, {}, assess_sample, NYBBLE_LAUNCHER(launch_sample)});
  catalogue.add<AcceptOp>({"cuda_accept", Backend::kCuda, {}, assess_accept, NYBBLE_LAUNCHER(launch_accept)});
  catalogue.add<GatherOp>({"cuda_gather", Backend::kCuda, {}, assess_gather, NYBBLE_LAUNCHER(launch_gather)});
}

}  // namespace nybble::cuda
