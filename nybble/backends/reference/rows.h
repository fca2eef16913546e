// Rows of any dtype, as doubles.
#pragma once

#include <span>
#include <vector>

#include "nybble/core/matrix_view.h"
#include "nybble/formats/minifloat.h"

namespace nybble::reference {

inline std::vector<double> read_row(const MatrixView& view, int64_t row) {
  std::vector<double> values(view.columns);
  const auto decode = view.dtype == DType::kFloat16 ? Float16::decode : BFloat16::decode;
  for (int64_t column = 0; column < view.columns; ++column) {
    values[column] = view.dtype == DType::kFloat32 ? view.row<float>(row)[column]
                                                   : decode(view.row<uint16_t>(row)[column]);
  }
  return values;
}

// Rounds to float32 on the way to a narrower type, as every other back end does.
inline void write_row(const MatrixView& view, int64_t row, std::span<const double> values) {
  const auto encode = view.dtype == DType::kFloat16 ? Float16::encode : BFloat16::encode;
  for (int64_t column = 0; column < view.columns; ++column) {
    const auto value = static_cast<float>(values[column]);
    if (view.dtype == DType::kFloat32) {
      view.row<float>(row)[column] = value;
    } else {
      view.row<uint16_t>(row)[column] = encode(value);
    }
  }
}

inline std::vector<double> round_row(std::span<const double> values, DType dtype) {
  std::vector<std::byte> storage(values.size() * size_of(dtype));
  const auto view = MatrixView::dense(storage.data(), dtype, 1, std::ssize(values));
  write_row(view, 0, values);
  return read_row(view, 0);
}

}  // namespace nybble::reference
