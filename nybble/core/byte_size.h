#pragma once

#include <cstdint>
#include <string>

namespace nybble {

// "17.3 GiB", for messages.
std::string describe_bytes(int64_t bytes);

}  // namespace nybble
