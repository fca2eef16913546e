#pragma once

#include <array>
#include <cstdint>

namespace nybble {

// What `Code`, of minifloat.h, decodes each byte to. A decoder branches on the sign, which in real data is
// random, so on the host a row takes several times as long without this table.
template <class Code>
const std::array<float, 256>& code_values() {
  static const auto kValues = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 256; ++code) values[code] = Code::decode(static_cast<uint8_t>(code));
    return values;
  }();
  return kValues;
}

}  // namespace nybble
