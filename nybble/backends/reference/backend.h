#pragma once

#include <memory>

#include "nybble/backends/device.h"
#include "nybble/plan/catalogue.h"

namespace nybble::reference {

void add_kernels(Catalogue& catalogue);
int64_t packed_bytes(const WeightShape& shape);
std::unique_ptr<Device> open_device();

}  // namespace nybble::reference
