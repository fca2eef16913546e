#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace nybble::bench {

// The value that `fraction` of the samples lie below, interpolated. There must be at least one sample.
inline double quantile(std::vector<double> samples, double fraction) {
  std::ranges::sort(samples);
  const double rank = fraction * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<size_t>(rank);
  return std::lerp(samples[below], samples[std::min(below + 1, samples.size() - 1)], rank - std::floor(rank));
}

// |actual - expected| / |expected| in the L2 norm. NaN if a value is not finite.
inline double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(double{actual[index]} - expected[index], 2);
    size += std::pow(double{expected[index]}, 2);
  }
  return std::isfinite(error) ? std::sqrt(error / size) : NAN;
}

}  // namespace nybble::bench
