#pragma once

#include <optional>
#include <string>

#include "nybble/backends/backends.h"

namespace nybble::test {

// Empty if the back end can run on this machine.
std::optional<std::string> why_unavailable(Backend backend);

// The program's one device of an available back end.
Device& shared_device(Backend backend);

}  // namespace nybble::test
