#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "nybble/plan/cuda_build.h"

namespace nybble {

// GPUs that can be planned for without being present.
std::vector<std::string_view> preset_names();

// Refuses a GPU on which `build` could run nothing.
std::optional<DeviceDescription> find_preset(std::string_view name,
                                             const CudaBuild& build = CudaBuild::parse());

}  // namespace nybble
