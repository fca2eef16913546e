// Which of a GPU's features a build of nybble can use. That depends on the code compiled into it and on the
// CUDA toolkit, so "the GPU lacks it" and "it is not compiled in" are different answers, with different
// remedies.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/core/device_description.h"

namespace nybble {

// What code was compiled for: sm_80, sm_90a, sm_120f.
struct GpuTarget {
  enum class Reach : uint8_t { kPortable, kFamily, kExact };  // no suffix, f, a

  int capability = 0;  // 10 · major + minor
  Reach reach = Reach::kPortable;
  bool machine_code = true;
  bool ptx = true;

  [[nodiscard]] std::string name() const;  // as CUDAARCHS spells it
};

// Toolkit versions are as CUDART_VERSION gives them: 12080 is 12.8.
struct CudaBuild {
  int toolkit = 0;
  std::vector<GpuTarget> targets;

  // From a version such as "12.8", and a list as CUDAARCHS takes it, such as "80;90a-real". What is not given
  // is as in a default build with the toolkit that nybble is tested with.
  static CudaBuild parse(const std::optional<std::string>& toolkit = {},
                         const std::optional<std::string>& targets = {});

  // The code that the driver would pick for a GPU, if any runs on it.
  [[nodiscard]] std::optional<GpuTarget> code_for(int capability) const;
  [[nodiscard]] std::string describe() const;
};

// Those that every GPU of a compute capability has. This is the one place where versions stand for features.
std::set<Feature> features_of_generation(int capability);

// `hardware` lists all the features that a GPU has. Those that the build cannot use move to `withheld`.
// Refuses if there is no code.
DeviceDescription as_built(DeviceDescription hardware, const std::optional<GpuTarget>& code, int toolkit,
                           bool has_cutlass = true);

}  // namespace nybble
