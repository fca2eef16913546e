#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "nybble/core/error.h"

namespace nybble {

// Whatever a file holds, a message about it is one short line of printable ASCII.
inline void check_message(const std::string& message) {
  const auto is_printable = [](char character) { return character >= ' ' && character <= '~'; };
  if (message.size() < 4000 && std::all_of(message.begin(), message.end(), is_printable)) return;
  std::fprintf(stderr, "unfit message: %s\n", message.c_str());
  std::abort();
}

}  // namespace nybble
