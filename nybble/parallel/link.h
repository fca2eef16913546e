#pragma once

#include <string>

#include "nybble/core/device_description.h"

namespace nybble {

// What joins the ranks' devices, as far as their kind tells. Its costs are published figures for GPUs.
struct Link {
  std::string_view name;
  int64_t ranks = 1;
  double latency_microseconds = 0;  // of an all-reduce
  double bytes_per_second = 1;

  static Link between(const DeviceDescription& device, int64_t ranks);

  [[nodiscard]] double sum_microseconds(int64_t bytes) const;
  [[nodiscard]] std::string describe() const;
};

}  // namespace nybble
