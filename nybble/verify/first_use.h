#pragma once

#include <set>

#include "nybble/backends/backends.h"
#include "nybble/plan/planner.h"

namespace nybble {

// On a kind of device that nybble has not been tested on, a kernel must match the reference before it is
// used. Plan with device(), and plan again for as long as passes() is false.
class FirstUseCheck {
 public:
  // `device` describes what open_device() gives for its back end.
  explicit FirstUseCheck(DeviceDescription device, const Catalogue& kernels = catalogue())
      : device_(std::move(device)), kernels_(&kernels) {}

  // With the kernels that have failed, which the planner rejects.
  [[nodiscard]] const DeviceDescription& device() const { return device_; }

  // Checks those of the plan's kernels that it has not met before. That allocates and synchronises.
  bool passes(const OperationPlan& plan);

 private:
  DeviceDescription device_;
  const Catalogue* kernels_;
  std::set<std::string_view> checked_;
};

}  // namespace nybble
