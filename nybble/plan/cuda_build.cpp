#include "nybble/plan/cuda_build.h"

#include <algorithm>
#include <array>
#include <regex>
#include <sstream>

#include "nybble/core/comma_separated.h"
#include "nybble/core/error.h"

namespace nybble {
namespace {

using Reach = GpuTarget::Reach;

constexpr int kOldestToolkit = 12000;
constexpr std::string_view kTestedToolkit = "13.0";
constexpr size_t kLongestOption = 256;

struct KnownTarget {
  int capability;
  int toolkit;  // the first that compiles for it
};

constexpr auto kKnownTargets = std::to_array<KnownTarget>({{75, 12020},  // for bf16 arithmetic in software
                                                           {80, kOldestToolkit},
                                                           {86, kOldestToolkit},
                                                           {87, kOldestToolkit},
                                                           {89, kOldestToolkit},
                                                           {90, kOldestToolkit},
                                                           {100, 12080},
                                                           {103, 12090},
                                                           {110, 13000},
                                                           {120, 12080},
                                                           {121, 12090}});
constexpr int kFirstToolkitWithFamilies = 12090;

// What kernels need of a build before they can use a feature. The others are in every build.
struct FeatureNeeds {
  Feature feature;
  int least_target;
  bool needs_suffix;  // "a" or "f": a plain target lacks the instructions
  int toolkit;
};

constexpr auto kFeatureNeeds = std::to_array<FeatureNeeds>({
    {Feature::kBFloat16Mma, 80, false, kOldestToolkit},
    {Feature::kBlockScaledMma, 120, true, 12080},
    {Feature::kDependentLaunch, 90, false, 12030},  // for graphs to capture such launches
    {Feature::kFp8Mma, 80, false, 12040},  // beside sm_80 code, these kernels alone are also built for sm_89
    {Feature::kTensorMemoryMma, 100, true, 12080},
    {Feature::kWarpgroupMma, 90, true, kOldestToolkit},
    {Feature::kWideClusters, 90, false, 12010},  // for st.async
});

// Every GPU that the toolkit knows, as in cmake/cuda.cmake.
std::string default_targets(int toolkit) {
  std::string targets = toolkit >= kKnownTargets.front().toolkit ? "75-real;80;90a-real" : "80;90a-real";
  if (toolkit >= kFirstToolkitWithFamilies) {
    targets += toolkit >= 13000 ? ";100f-real;110f-real;120f-real" : ";100f-real;120f-real";
  } else if (toolkit >= 12080) {
    targets += ";100a-real;120a-real";
  }
  return targets;
}

std::string describe_toolkit(int toolkit) {
  return concat("CUDA ", toolkit / 1000, ".", toolkit % 1000 / 10);
}

int first_toolkit_for(int capability) {
  const auto* known = std::ranges::find(kKnownTargets, capability, &KnownTarget::capability);
  return known != kKnownTargets.end() ? known->toolkit : 0;
}

int parse_toolkit(const std::string& text) {
  std::smatch parts;
  require(text.size() <= kLongestOption &&
              std::regex_match(text, parts, std::regex(R"((\d{1,2})(?:\.(\d{1,2})(?:\.\d+)?)?)")),
          "cuda must be a version such as 12.8, not '", text.substr(0, kLongestOption), "'");
  const int toolkit = 1000 * std::stoi(parts[1]) + (parts[2].matched ? 10 * std::stoi(parts[2]) : 0);
  require(toolkit >= kOldestToolkit, "nybble needs ", describe_toolkit(kOldestToolkit), " or later, not ",
          text);
  return toolkit;
}

GpuTarget parse_target(const std::string& text, int toolkit) {
  std::smatch parts;
  require(std::regex_match(text, parts, std::regex(R"((?:sm_)?(\d{2,3})([af]?)(-real|-virtual)?)")),
          "built_for must list architectures by number, as in '80;90a-real', and '", text, "' is not one");
  const GpuTarget target{.capability = std::stoi(parts[1]),
                         .reach = parts[2] == "a"   ? Reach::kExact
                                  : parts[2] == "f" ? Reach::kFamily
                                                    : Reach::kPortable,
                         .machine_code = parts[3] != "-virtual",
                         .ptx = parts[3] != "-real"};
  const int first_with_suffix = target.reach == Reach::kExact ? 90 : target.reach == Reach::kFamily ? 100 : 0;
  const int first_toolkit = first_toolkit_for(target.capability);
  require(first_toolkit > 0 && target.capability >= first_with_suffix, text,
          " is not a target that nybble knows; it knows ",
          comma_separated(kKnownTargets,
                          [](const KnownTarget& known) { return std::to_string(known.capability); }),
          ", with the suffixes that nvcc allows");
  const int needed = std::max(first_toolkit, target.reach == Reach::kFamily ? kFirstToolkitWithFamilies : 0);
  require(toolkit >= needed, "building for ", text, " needs ", describe_toolkit(needed), " or later, not ",
          describe_toolkit(toolkit));
  return target;
}

// Machine code runs only within its major version. Portable PTX is compiled for any later GPU.
bool runs_on(const GpuTarget& target, int capability, bool as_ptx) {
  if (!(as_ptx ? target.ptx : target.machine_code) || target.capability > capability) return false;
  if (target.reach == Reach::kExact) return target.capability == capability;
  return target.capability / 10 == capability / 10 || (as_ptx && target.reach == Reach::kPortable);
}

// For a GPU's own code, and all of its features.
std::string how_to_build_for(const DeviceDescription& hardware, int toolkit) {
  const int capability = hardware.compute_capability;
  int needed = first_toolkit_for(capability);
  bool suffix = false;
  for (const FeatureNeeds& needs : kFeatureNeeds) {
    if (!hardware.has(needs.feature)) continue;
    needed = std::max(needed, needs.toolkit);
    suffix |= needs.needs_suffix;
  }
  return concat("build with CUDAARCHS=", capability, suffix ? "a" : "",
                needed > toolkit ? concat(" and ", describe_toolkit(needed), " or later") : "");
}

}  // namespace

std::string GpuTarget::name() const {
  const char* suffix = reach == Reach::kExact ? "a" : reach == Reach::kFamily ? "f" : "";
  return concat(capability, suffix, !ptx ? "-real" : !machine_code ? "-virtual" : "");
}

CudaBuild CudaBuild::parse(const std::optional<std::string>& toolkit,
                           const std::optional<std::string>& targets) {
  CudaBuild build{parse_toolkit(toolkit.value_or(std::string(kTestedToolkit)))};
  std::string list = targets.value_or(default_targets(build.toolkit));
  require(list.size() <= kLongestOption, "built_for may have at most ", kLongestOption, " characters");
  std::ranges::replace_if(
      list, [](char separator) { return separator == ';' || separator == ','; }, ' ');
  std::istringstream words(list);
  for (std::string word; words >> word;) build.targets.push_back(parse_target(word, build.toolkit));
  require(!build.targets.empty(), "built_for must list at least one architecture");
  return build;
}

std::optional<GpuTarget> CudaBuild::code_for(int capability) const {
  const auto closeness = [](const GpuTarget& target) { return std::pair(target.capability, target.reach); };
  for (const bool as_ptx : {false, true}) {
    std::optional<GpuTarget> best;
    for (const GpuTarget& target : targets) {
      if (runs_on(target, capability, as_ptx) && (!best || closeness(target) > closeness(*best)))
        best = target;
    }
    if (best) return best;
  }
  return std::nullopt;
}

std::string CudaBuild::describe() const {
  std::string list;
  for (const GpuTarget& target : targets) list += concat(list.empty() ? "" : ";", target.name());
  return concat(describe_toolkit(toolkit), ", for ", list);
}

std::set<Feature> features_of_generation(int capability) {
  std::set<Feature> features;
  if (capability >= 80) features.insert(Feature::kBFloat16Mma);
  if (capability >= 90) features.insert(Feature::kDependentLaunch);
  if (capability == 90) features.insert(Feature::kWarpgroupMma);
  if (capability == 89 || capability / 10 == 12) features.insert(Feature::kFp8Mma);
  if (capability == 100 || capability == 103 || capability == 110) features.insert(Feature::kTensorMemoryMma);
  if (capability == 120 || capability == 121) features.insert(Feature::kBlockScaledMma);
  return features;
}

DeviceDescription as_built(DeviceDescription hardware, const std::optional<GpuTarget>& code, int toolkit,
                           bool has_cutlass) {
  require(hardware.compute_capability >= kKnownTargets.front().capability, hardware.name,
          " is older than Turing (sm_75), the first generation that nybble runs on");
  const std::string remedy = how_to_build_for(hardware, toolkit);
  if (!code) fail("code for ", hardware.name, " is not compiled in; ", remedy);
  for (const FeatureNeeds& needs : kFeatureNeeds) {
    const bool compiled_in = code->capability >= needs.least_target && toolkit >= needs.toolkit &&
                             (!needs.needs_suffix || code->reach != Reach::kPortable);
    if (compiled_in || hardware.features.erase(needs.feature) == 0) continue;
    hardware.withheld.insert(needs.feature);
    hardware.remedy = remedy;
  }
  if (!has_cutlass && hardware.could_have(Feature::kTensorMemoryMma)) {
    hardware.features.erase(Feature::kTensorMemoryMma);
    hardware.withheld.insert(Feature::kTensorMemoryMma);
    hardware.remedy = concat(hardware.remedy.empty() ? "build" : remedy + ", and",
                             " with CUTLASS's headers, from PyPI's nvidia-cutlass");
  }
  hardware.run_on_hardware = hardware.has(Feature::kWarpgroupMma);
  return hardware;
}

}  // namespace nybble
