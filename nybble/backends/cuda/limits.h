#pragma once

#include "nybble/backends/device.h"

namespace nybble::cuda {

// Times a kernel that only reads memory and one that only multiplies random bf16 data.
MeasuredLimits measure_limits(Device& device);

}  // namespace nybble::cuda
