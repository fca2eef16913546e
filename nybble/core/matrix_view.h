#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "nybble/core/portable.h"

namespace nybble {

// Element types of activations and of the KV cache.
enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
constexpr std::string_view name_of(DType dtype) {
  if (dtype == DType::kFloat32) return "float32";
  return dtype == DType::kBFloat16 ? "bf16" : "fp16";
}

// A [rows, columns] matrix in a device's memory, which the view does not own.
struct MatrixView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // in elements

  static MatrixView dense(void* data, DType dtype, int64_t rows, int64_t columns) {
    return {data, dtype, rows, columns, columns};
  }

  template <class Element>
  [[nodiscard]] NYBBLE_HOST_DEVICE Element* row(int64_t index) const {
    return static_cast<Element*>(data) + index * row_stride;
  }

  [[nodiscard]] MatrixView slice_rows(int64_t first, int64_t count) const {
    return {offset(first * row_stride), dtype, count, columns, row_stride};
  }

  [[nodiscard]] MatrixView slice_columns(int64_t first, int64_t count) const {
    return {offset(first), dtype, rows, count, row_stride};
  }

 private:
  [[nodiscard]] void* offset(int64_t elements) const {
    return static_cast<std::byte*>(data) + elements * size_of(dtype);
  }
};

}  // namespace nybble
