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
    case Feature::kBlockScaledMma:
      return "native FP4 products (block-scaled mma.sync)";
    case Feature::kFp8Mma:
      return "FP8 tensor cores (mma.sync)";
    case Feature::kTensorMemoryMma:
      return "native FP4 products (tcgen05)";
    case Feature::kDependentLaunch:
      return "programmatic dependent launch";
    case Feature::kWarpgroupMma:
      return "warpgroup products (wgmma)";
    case Feature::kWideClusters:
      return "clusters of 16 thread blocks";
  }
  return "unknown";
}

std::string DeviceDescription::describe_missing(Feature feature) const {
  if (withheld.contains(feature)) return concat(name_of(feature), " (not compiled in: ", remedy, ")");
  return concat(name_of(feature), ", which ", name, " lacks");
}

std::vector<std::string> DeviceDescription::describe_failures() const {
  std::vector<std::string> sentences;
  sentences.reserve(failed_kernels.size());
  for (const auto& [kernel, failure] : failed_kernels) {
    sentences.push_back(concat(kernel, " is not used, because it failed its check on ", name, " (", failure,
                               "); please report this, with the output of nybble selftest"));
  }
  return sentences;
}

}  // namespace nybble
