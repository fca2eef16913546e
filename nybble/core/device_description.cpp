#include "nybble/core/device_description.h"

#include "nybble/core/error.h"

namespace nybble {

std::string_view name_of(Backend backend) {
  switch (backend) {
    case Backend::kReference:
      return "reference";
    case Backend::kCpu:
      return "cpu";
    case Backend::kCuda:
      return "cuda";
  }
  return "unknown";
}

std::string_view name_of(Feature feature) {
  switch (feature) {
    case Feature::kAvx2:
      return "AVX2 with FMA";
    case Feature::kBFloat16Mma:
      return "bf16 tensor cores (mma.sync)";
    case Feature::kAsyncCopy:
      return "asynchronous copies (cp.async)";
    case Feature::kDependentLaunch:
      return "programmatic dependent launch";
    case Feature::kWarpgroupMma:
      return "warpgroup products (wgmma)";
    case Feature::kWideClusters:
      return "clusters of 16 thread blocks";
  }
  return "unknown";
}

std::vector<std::string> DeviceDescription::why_without(Feature feature) const {
  if (has(feature)) return {};
  const auto found = withheld.find(feature);
  std::vector<std::string> reasons = found != withheld.end() ? found->second : std::vector{name + " lacks"};
  for (std::string& reason : reasons) reason = concat(name_of(feature), ", which ", reason);
  return reasons;
}

}  // namespace nybble
