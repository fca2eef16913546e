#include "nybble/parallel/link.h"

#include <cmath>

#include "nybble/core/error.h"

namespace nybble {

Link Link::between(const DeviceDescription& device, int64_t ranks) {
  const auto peers = static_cast<double>(ranks - 1);
  if (device.backend != Backend::kCuda) return {"local sockets", ranks, 20 * peers, 2e9};
  // The data-centre chips, A100 to GB300. Their PCIe cards are taken for the same.
  const int capability = device.compute_capability;
  if (capability == 80 || capability == 90 || capability / 10 == 10)
    return {"NVLink", ranks, 6.6 + 1.2 * peers, 370e9};
  return {"PCIe", ranks, 8 + 2 * peers, 22e9};
}

double Link::sum_microseconds(int64_t bytes) const {
  const double passes = 2.0 * static_cast<double>(ranks - 1) / static_cast<double>(ranks);
  return latency_microseconds + 1e6 * passes * static_cast<double>(bytes) / bytes_per_second;
}

std::string Link::describe() const {
  return concat(name, ", at ", std::lround(latency_microseconds), " µs an all-reduce and ",
                bytes_per_second / 1e9, " GB/s");
}

}  // namespace nybble
