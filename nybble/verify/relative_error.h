#pragma once

#include <cmath>
#include <span>

namespace nybble {

// |actual - expected| / |expected| in the L2 norm. NaN if a value is not finite.
inline double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(double{actual[index]} - expected[index], 2);
    size += std::pow(double{expected[index]}, 2);
  }
  if (error == 0) return 0;
  return std::isfinite(error) ? std::sqrt(error / size) : NAN;
}

}  // namespace nybble
