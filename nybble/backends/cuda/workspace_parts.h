#pragma once

#include <cstddef>

#include "nybble/core/matrix_view.h"

namespace nybble::cuda {

// Cuts a workspace into aligned parts. With null `memory`, it only adds up their `bytes`.
struct WorkspaceParts {
  std::byte* memory;
  int64_t bytes = 0;

  [[nodiscard]] std::byte* next() const { return memory != nullptr ? memory + bytes : nullptr; }

  template <class Element>
  Element* take(int64_t count) {
    auto* part = reinterpret_cast<Element*>(next());
    bytes += round_up(count * int64_t{sizeof(Element)}, 256);
    return part;
  }

  MatrixView take_matrix(DType dtype, int64_t rows, int64_t columns) {
    return MatrixView::dense(take<std::byte>(rows * columns * size_of(dtype)), dtype, rows, columns);
  }
};

}  // namespace nybble::cuda
