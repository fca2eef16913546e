// How activations are quantised for tensor cores that multiply FP4 weights as they are stored.
//
// A product's input is bf16, and is quantised by block_scaled.h. Under a plain SiLU, an MoE layer rounds its
// gate and up sums to bf16 as well: one kernel then activates and quantises them.
#pragma once

#include "nybble/formats/block_scaled.h"
#include "nybble/formats/weight_format.h"

namespace nybble {

NYBBLE_HOST_DEVICE constexpr BlockFormat native_activation_format(WeightFormat weights) {
  return weights == WeightFormat::kNvfp4 ? BlockFormat::kNvfp4 : BlockFormat::kMxfp8;
}

}  // namespace nybble
