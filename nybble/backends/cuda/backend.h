#pragma once

#include <memory>
#include <optional>
#include <string>

#include "nybble/backends/device.h"
#include "nybble/plan/catalogue.h"

namespace nybble::cuda {

void add_kernels(Catalogue& catalogue);
int64_t packed_bytes(const WeightShape& shape);
// The toolkit and architectures that the kernels were compiled with and for; empty if they were not.
std::string_view describe_build();

// Empty if open_device() will work on this machine; otherwise the reason that it would throw.
std::optional<std::string> why_unavailable();
// Tests pass `stand_in` to have this GPU plan and launch within another's features and shared memory.
std::unique_ptr<Device> open_device(const std::optional<DeviceDescription>& stand_in = std::nullopt);

}  // namespace nybble::cuda
