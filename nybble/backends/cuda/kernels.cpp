#include "nybble/backends/cuda/backend.h"

namespace nybble::cuda {

void add_kernels(Catalogue&) {}
int64_t packed_bytes(const WeightShape& shape) { return shape.experts * shape.bytes_per_expert(); }

}  // namespace nybble::cuda
