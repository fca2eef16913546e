#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/offload/launchers.h"
#include "nybble/backends/cuda/product/cost.h"

namespace nybble::cuda {
namespace {

// What 16 lanes of each generation's PCIe give a kernel. Only Hopper's figure was measured.
double host_bytes_per_second(const DeviceDescription& device) {
  if (device.integrated) return device.bytes_per_second / 2;
  return device.compute_capability >= 90 ? 50e9 : device.compute_capability >= 80 ? 25e9 : 12e9;
}

Assessment assess_fetch(const FetchExpertsOp& op, int64_t tokens, const DeviceDescription& device) {
  const double bytes = op.expected_misses(tokens) * static_cast<double>(op.layer.bytes_per_expert());
  Assessment assessment{.microseconds = 2 * kLaunchMicroseconds + 1e6 * bytes / host_bytes_per_second(device),
                        .workspace_bytes = sizeof(ExpertMisses),
                        .precision = "a copy"};
  const int64_t experts = std::max(op.places, op.layer.router_experts());
  assessment.reject_unless(experts <= kMostExperts, "takes at most ", kMostExperts,
                           " experts and places, not ", experts);
  assessment.reject_unless(op.layer.slots() <= kMostTopK, "takes at most top-", kMostTopK, ", not top-",
                           op.layer.slots());
  return assessment;
}

}  // namespace

void add_offload_kernels(Catalogue& catalogue) {
  catalogue.add<FetchExpertsOp>(
      {"cuda_fetch_experts", Backend::kCuda, {}, assess_fetch, NYBBLE_LAUNCHER(launch_fetch_experts)});
}

}  // namespace nybble::cuda
