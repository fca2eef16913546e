// Describes operands to Hopper's tensor memory accelerator, which copies boxes of them.
#pragma once

#include <cuda.h>

#include "nybble/core/matrix_view.h"
#include "nybble/ops/packed_weight.h"

namespace nybble::cuda {

// [experts][strips][a strip], in 8-byte elements, because a box may be only 256 elements wide.
CUtensorMap map_tiles(const PackedWeight& weight, int box_bytes, int box_strips);

// [tokens][groups][columns] of 16-bit values. A box is one weight tile's columns, swizzled as wgmma reads
// them.
CUtensorMap map_input(const MatrixView& input, int64_t groups, int box_tokens);

}  // namespace nybble::cuda
