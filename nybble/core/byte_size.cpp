#include "nybble/core/byte_size.h"

#include <array>
#include <iomanip>

#include "nybble/core/error.h"

namespace nybble {

std::string describe_bytes(int64_t bytes) {
  if (bytes < 1024) return concat(bytes, " bytes");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return concat(std::fixed, std::setprecision(1), amount, ' ', kUnits[unit]);
}

}  // namespace nybble
