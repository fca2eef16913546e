#include "nybble/plan/presets.h"

#include <map>

namespace nybble {
namespace {

constexpr int64_t kKibibyte = 1024;
constexpr int64_t kMebibyte = kKibibyte * 1024;

const std::map<std::string_view, DeviceDescription>& presets() {
  using enum Feature;
  static const std::map<std::string_view, DeviceDescription> kPresets = {
      {"a100",
       {.name = "NVIDIA A100 80GB",
        .backend = Backend::kCuda,
        .features = {kBFloat16Mma, kAsyncCopy},
        .processors = 108,
        .shared_memory_per_block = 163 * kKibibyte,
        .memory_bytes = 81920 * kMebibyte,
        .bytes_per_second = 2.039e12,
        .flops_per_second = 312e12}},
      {"h100",
       {.name = "NVIDIA H100 80GB HBM3",
        .backend = Backend::kCuda,
        .features = {kBFloat16Mma, kAsyncCopy, kDependentLaunch, kWarpgroupMma, kWideClusters},
        .processors = 132,
        .shared_memory_per_block = 227 * kKibibyte,
        .memory_bytes = 81559 * kMebibyte,
        .bytes_per_second = 3.352e12,
        .flops_per_second = 989e12}},
  };
  return kPresets;
}

}  // namespace

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names;
  for (const auto& [name, description] : presets()) names.push_back(name);
  return names;
}

std::optional<DeviceDescription> find_preset(std::string_view name) {
  const auto found = presets().find(name);
  if (found == presets().end()) return std::nullopt;
  return found->second;
}

}  // namespace nybble
