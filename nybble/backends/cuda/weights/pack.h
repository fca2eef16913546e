#pragma once

#include "nybble/ops/packed_weight.h"

namespace nybble::cuda {

// Device::pack, for a source that is generated or whose pointers are device memory.
void pack_rows(const WeightMatrix& source, const PackedWeight& target, int64_t expert, int64_t first_row,
               void* stream);

}  // namespace nybble::cuda
