#pragma once

#include "nybble/program/program.h"

namespace nybble {

// Adds every rank's values, in place. The communicator runs it, so it has no kernels in the catalogue.
struct SumOverRanksOp {
  int64_t ranks = 1;
  int64_t row_bytes = 0;
  Slice written = {};  // the columns that this rank has; the others count as zeros

  struct Arguments {
    MatrixView values;

    [[nodiscard]] int64_t tokens() const { return values.rows; }
  };
};

// `values` is a whole matrix.
inline Node sum_over_ranks(const Program& program, Value values, Slice written, int64_t ranks) {
  const auto op = [=, precision = program.matrices[values.matrix].precision](const Target& target) {
    const DType dtype = precision == Precision::kFloat32 ? DType::kFloat32 : target.activation_dtype;
    return SumOverRanksOp{ranks, values.columns * size_of(dtype), written};
  };
  const auto arguments = [values](const SumOverRanksOp&, Frame& frame) {
    return SumOverRanksOp::Arguments{frame.write(values)};
  };
  return {"all_reduce", Call<SumOverRanksOp>{op, arguments}};
}

}  // namespace nybble
