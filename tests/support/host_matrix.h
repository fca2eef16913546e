#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <vector>

namespace nybble::test {

// Row-major floats in host memory: the inputs and results of tests, whatever a device stores them as.
struct HostMatrix {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<float> values;

  HostMatrix() = default;
  HostMatrix(int64_t row_count, int64_t column_count, float value = 0)
      : rows(row_count), columns(column_count), values(row_count * column_count, value) {}

  float& at(int64_t row, int64_t column) { return values[row * columns + column]; }
  [[nodiscard]] float at(int64_t row, int64_t column) const { return values[row * columns + column]; }
  std::span<float> row(int64_t index) { return std::span(values).subspan(index * columns, columns); }

  [[nodiscard]] HostMatrix first_rows(int64_t count) const;
  [[nodiscard]] HostMatrix select_rows(std::span<const int64_t> indices) const;
  [[nodiscard]] HostMatrix select_columns(std::span<const int64_t> indices) const;
};

// first, first + 1, ... first + count - 1
std::vector<int64_t> index_range(int64_t first, int64_t count);

float round_to_bfloat16(float value);

// Roughly normal values, all exact in bf16, so that every device sees the same inputs.
HostMatrix random_matrix(int64_t rows, int64_t columns, uint64_t seed, float deviation = 1, float mean = 0);

double relative_error(const HostMatrix& actual, const HostMatrix& expected);  // in the L2 norm

// The relative L2 error is at most `tolerance`. So that a small fault cannot hide in a large matrix, each row
// and each element has a bound too, wider only by what chance needs. A tolerance of 0 asks for equal values.
testing::AssertionResult is_close(const HostMatrix& actual, const HostMatrix& expected, double tolerance);

}  // namespace nybble::test
