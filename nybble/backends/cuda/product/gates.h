// Which weights each kind of product takes, and the precision that it gives.
#pragma once

#include "nybble/ops/packed_weight.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

enum class ProductKind : uint8_t {
  kStrip,         // in 16 bits, from any layout
  kTiled,         // in 16 bits, from any layout but that of sm_120's native FP4
  kPipelined,     // in 16 bits, from neither layout of native FP4
  kPipelinedFp8,  // on Hopper's FP8 tensor cores
  kTiledFp8,      // on those of Ada and sm_120
  kNative,        // on sm_120's block-scaled tensor cores
  kTcgen05,       // on those of sm_100 to sm_110
};

void assess_product(const WeightShape& shape, ProductKind kind, const DeviceDescription& device,
                    Assessment& assessment);

}  // namespace nybble::cuda
