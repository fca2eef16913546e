#pragma once

#include <optional>
#include <string>

#include "nybble/checkpoint/config_files.h"

namespace nybble {

// The config of one of built_in_models(), or nothing for any other name.
std::optional<ConfigFiles> built_in_config(const std::string& name);

}  // namespace nybble
