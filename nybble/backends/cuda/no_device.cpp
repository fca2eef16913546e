// Linked in place of device.cu when there is no nvcc.
#include "nybble/backends/cuda/backend.h"
#include "nybble/core/error.h"

namespace nybble::cuda {

std::optional<std::string> why_unavailable() {
  return "CUDA is not compiled in; install nybble again with nvcc on the PATH";
}

std::unique_ptr<Device> open_device(const std::optional<DeviceDescription>& /*stand_in*/) {
  fail(*why_unavailable());
}

}  // namespace nybble::cuda
