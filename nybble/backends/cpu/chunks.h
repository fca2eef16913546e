// Kernels that take any dtype work through a row in float32 chunks, which fit on the stack and in L1.
#pragma once

#include <algorithm>
#include <array>

#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/core/matrix_view.h"

namespace nybble::cpu {

constexpr int64_t kChunkColumns = 512;
using Chunk = std::array<float, kChunkColumns>;

// Calls visit(first column, count) for each chunk of a row.
template <class Visit>
void for_each_chunk(int64_t columns, const Visit& visit) {
  for (int64_t first = 0; first < columns; first += kChunkColumns) {
    visit(first, std::min(kChunkColumns, columns - first));
  }
}

inline void load_chunk(const MatrixView& view, int64_t row, int64_t first, int64_t count, float* values) {
  if (view.dtype == DType::kFloat32) {
    std::copy_n(view.row<float>(row) + first, count, values);
  } else {
    const auto decode = view.dtype == DType::kFloat16 ? decode_float16 : decode_bfloat16;
    decode(view.row<uint16_t>(row) + first, count, values);
  }
}

inline void store_chunk(const MatrixView& view, int64_t row, int64_t first, int64_t count,
                        const float* values) {
  if (view.dtype == DType::kFloat32) {
    std::copy_n(values, count, view.row<float>(row) + first);
  } else {
    const auto encode = view.dtype == DType::kFloat16 ? encode_float16 : encode_bfloat16;
    encode(values, count, view.row<uint16_t>(row) + first);
  }
}

// Leaves the values as storing and loading them would.
inline void round_chunk(DType dtype, int64_t count, float* values) {
  if (dtype == DType::kFloat32) return;
  std::array<uint16_t, kChunkColumns> codes;
  const auto view = MatrixView::dense(codes.data(), dtype, 1, count);
  store_chunk(view, 0, 0, count, values);
  load_chunk(view, 0, 0, count, values);
}

}  // namespace nybble::cpu
