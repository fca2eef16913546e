#include "tests/support/devices.h"

#include <cstdlib>
#include <map>

#include "nybble/backends/cpu/backend.h"
#include "nybble/backends/cuda/backend.h"
#include "nybble/plan/presets.h"

namespace nybble::test {
namespace {

std::unique_ptr<Device> open_gpu() {
  const char* preset = std::getenv("NYBBLE_TEST_AS");  // NOLINT(concurrency-mt-unsafe): nothing sets it
  if (preset == nullptr) return cuda::open_device();
  const DeviceDescription real = describe_device("cuda");
  const std::optional<DeviceDescription> stand_in = find_preset(preset);
  if (!stand_in) fail("NYBBLE_TEST_AS must name a GPU preset, not '", preset, "'");
  for (const Feature feature : stand_in->features) {
    const bool has_twin = real.has(Feature::kWarpgroupMma) &&
                          (feature == Feature::kBlockScaledMma || feature == Feature::kFp8Mma ||
                           feature == Feature::kTensorMemoryMma);
    require(real.has(feature) || has_twin, "standing in for ", preset, " needs ",
            real.describe_missing(feature));
  }
  return cuda::open_device(stand_in);
}

}  // namespace

std::optional<std::string> why_unavailable(Backend backend) {
  static const auto kCudaReason = cuda::why_unavailable();
  if (backend == Backend::kCuda) return kCudaReason;
  return backend == Backend::kCpu ? cpu::why_unavailable() : std::nullopt;
}

Device& shared_device(Backend backend) {
  // Never destroyed: at exit the CUDA runtime may already be gone.
  static auto& devices = *new std::map<Backend, std::unique_ptr<Device>>;
  std::unique_ptr<Device>& device = devices[backend];
  if (!device) device = backend == Backend::kCuda ? open_gpu() : open_device(name_of(backend));
  return *device;
}

}  // namespace nybble::test
