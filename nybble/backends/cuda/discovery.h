#pragma once

#include "nybble/core/device_description.h"

namespace nybble::cuda {

// The calling thread's GPU. Both throw, with the reason, if there is none that this build can use.
int current_gpu();
DeviceDescription describe_current_gpu();

}  // namespace nybble::cuda
