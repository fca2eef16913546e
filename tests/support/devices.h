#pragma once

#include <optional>
#include <string>

#include "nybble/backends/backends.h"

namespace nybble::test {

// Empty if the back end can run on this machine.
std::optional<std::string> why_unavailable(Backend backend);

// The program's one device of an available back end. With NYBBLE_TEST_AS set to a preset, such as t4, the GPU
// keeps within that one's features and shared memory: see docs/gpus.md.
Device& shared_device(Backend backend);

}  // namespace nybble::test
