#pragma once

#include <memory>
#include <optional>
#include <string>

#include "nybble/backends/device.h"
#include "nybble/plan/catalogue.h"

namespace nybble::cpu {

void add_kernels(Catalogue& catalogue);
int64_t packed_bytes(const WeightShape& shape);

// Empty if open_device() will work on this machine; otherwise the reason that it would throw.
std::optional<std::string> why_unavailable();
std::unique_ptr<Device> open_device();

// Whether FP4 products can take the routines in avx512/.
bool has_avx512_vnni();

}  // namespace nybble::cpu
