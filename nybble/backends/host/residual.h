#pragma once

#include <algorithm>

#include "nybble/ops/add_norm.h"

namespace nybble::host {

// A row of the residual, where its sum belongs.
inline float* place_for_sum(const AddNormOp::Arguments& arguments, int64_t row) {
  auto* residual = arguments.residual.row<float>(row);
  if (arguments.sum.data == nullptr || arguments.sum.data == arguments.residual.data) return residual;
  std::copy_n(residual, arguments.residual.columns, arguments.sum.row<float>(row));
  return arguments.sum.row<float>(row);
}

}  // namespace nybble::host
