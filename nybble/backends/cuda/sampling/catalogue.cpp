#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/sampling/launchers.h"

namespace nybble::cuda {
namespace {

Assessment assess_sample(const SampleOp& op, int64_t tokens, const DeviceDescription& device) {
  return {.microseconds = roofline_microseconds(device, static_cast<double>(tokens * op.vocabulary * 4), 0),
          .shared_memory_bytes = 33 << 10,  // a histogram each for top-k and top-p
          .workspace_bytes = sample_workspace_bytes(op, tokens),
          .precision = "float32"};
}

}  // namespace

void add_sampling_kernels(Catalogue& catalogue) {
  catalogue.add<SampleOp>({"cuda_sample", Backend::kCuda, {}, assess_sample, NYBBLE_LAUNCHER(launch_sample)});
}

}  // namespace nybble::cuda
