#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "nybble/core/device_description.h"

namespace nybble {

// GPUs that can be planned for without being present.
std::vector<std::string_view> preset_names();
std::optional<DeviceDescription> find_preset(std::string_view name);

}  // namespace nybble
