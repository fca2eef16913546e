// Which weights each kind of product takes, and the precision that it gives.
#pragma once

#include "nybble/ops/packed_weight.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

enum class ProductKind : uint8_t {
  kStrip,   // in 16 bits, from any layout
  kTiled,   // in 16 bits, from any layout but that of native FP4
  kFp8,     // on Hopper's FP8 tensor cores
  kNative,  // on block-scaled tensor cores
};

void assess_product(const WeightShape& shape, ProductKind kind, const DeviceDescription& device,
                    Assessment& assessment);

}  // namespace nybble::cuda
