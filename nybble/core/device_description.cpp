#include "nybble/core/device_description.h"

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

}  // namespace nybble
