#pragma once

#include "nybble/core/device_description.h"

namespace nybble::cuda {

// The current GPU. Throws, with the reason, if there is none that this build can use.
DeviceDescription describe_current_gpu();

}  // namespace nybble::cuda
