#include "nybble/plan/presets.h"

#include <algorithm>
#include <array>

namespace nybble {
namespace {

// Memory and rates are approximate. Thor and the Spark share their memory with the host.
struct Preset {
  std::string_view key;
  std::string_view name;
  int capability;
  int processors;
  int64_t shared_kibibytes;  // for one block
  int64_t memory_mebibytes;
  double gigabytes_per_second;
  double teraflops;  // dense 16-bit products, with float32 sums
  bool wide_clusters = false;
};

constexpr auto kPresets = std::to_array<Preset>({
    {"t4", "NVIDIA T4", 75, 40, 64, 15360, 320, 65},
    {"a100", "NVIDIA A100 80GB", 80, 108, 163, 81920, 2039, 312},
    {"rtx-3090", "NVIDIA GeForce RTX 3090", 86, 82, 99, 24576, 936, 71},
    {"rtx-4090", "NVIDIA GeForce RTX 4090", 89, 128, 99, 24564, 1008, 165},
    {"l40s", "NVIDIA L40S", 89, 142, 99, 46068, 864, 362},
    {"h100", "NVIDIA H100 80GB HBM3", 90, 132, 227, 81559, 3352, 989, true},
    {"h200", "NVIDIA H200", 90, 132, 227, 143771, 4800, 989, true},
    {"b200", "NVIDIA B200", 100, 148, 227, 183359, 7700, 2250, true},
    {"gb300", "NVIDIA GB300", 103, 152, 227, 284208, 8000, 2500, true},
    {"thor", "NVIDIA Jetson AGX Thor", 110, 20, 227, 125000, 273, 258},
    {"rtx-5090", "NVIDIA GeForce RTX 5090", 120, 170, 99, 32607, 1792, 209},
    {"rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell", 120, 188, 99, 97887, 1792, 503},
    {"dgx-spark", "NVIDIA GB10 (DGX Spark)", 121, 48, 99, 122500, 273, 125},
});

}  // namespace

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names(kPresets.size());
  std::ranges::transform(kPresets, names.begin(), &Preset::key);
  return names;
}

std::optional<DeviceDescription> find_preset(std::string_view name, const CudaBuild& build) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::key);
  if (preset == kPresets.end()) return std::nullopt;
  DeviceDescription hardware{.name = std::string(preset->name),
                             .backend = Backend::kCuda,
                             .features = features_of_generation(preset->capability),
                             .processors = preset->processors,
                             .shared_memory_per_block = preset->shared_kibibytes << 10,
                             .memory_bytes = preset->memory_mebibytes << 20,
                             .bytes_per_second = 1e9 * preset->gigabytes_per_second,
                             .flops_per_second = 1e12 * preset->teraflops,
                             .compute_capability = preset->capability};
  if (preset->wide_clusters) hardware.features.insert(Feature::kWideClusters);
  return as_built(std::move(hardware), build.code_for(preset->capability), build.toolkit);
}

}  // namespace nybble
