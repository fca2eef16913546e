// The reference's packed layout: each row as the checkpoint has it, after its own global scale.
#pragma once

#include <span>

#include "nybble/ops/packed_weight.h"

namespace nybble::reference {

void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target, int64_t expert,
              int64_t row);

// Writes the `columns` values of one row.
void unpack_row(const PackedWeight& weight, int64_t expert, int64_t row, std::span<float> values);

}  // namespace nybble::reference
