#include "tests/support/devices.h"

#include <map>

#include "nybble/backends/cpu/backend.h"
#include "nybble/backends/cuda/backend.h"

namespace nybble::test {

std::optional<std::string> why_unavailable(Backend backend) {
  static const auto kCudaReason = cuda::why_unavailable();
  if (backend == Backend::kCuda) return kCudaReason;
  return backend == Backend::kCpu ? cpu::why_unavailable() : std::nullopt;
}

Device& shared_device(Backend backend) {
  // Never destroyed: at exit the CUDA runtime may already be gone.
  static auto& devices = *new std::map<Backend, std::unique_ptr<Device>>;
  std::unique_ptr<Device>& device = devices[backend];
  if (!device) device = open_device(name_of(backend));
  return *device;
}

}  // namespace nybble::test
