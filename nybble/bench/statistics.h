#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace nybble::bench {

// The value that `fraction` of the samples lie below, interpolated. There must be at least one sample.
inline double quantile(std::vector<double> samples, double fraction) {
  std::ranges::sort(samples);
  const double rank = fraction * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<size_t>(rank);
  return std::lerp(samples[below], samples[std::min(below + 1, samples.size() - 1)], rank - std::floor(rank));
}

}  // namespace nybble::bench
