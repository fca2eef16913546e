#include "tests/support/host_matrix.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <sstream>

#include "nybble/core/random.h"
#include "nybble/formats/minifloat.h"

namespace nybble::test {
namespace {

constexpr double kRowAllowance = 2;
constexpr double kElementAllowance = 16;  // of an error relative to the element plus its row's typical size

double ratio(double error, double size) {
  if (std::isnan(error)) return std::numeric_limits<double>::infinity();
  return error == 0 ? 0 : error / size;
}

// The worst of many errors, and the span of those that pass a limit.
struct Tally {
  double limit = 0;
  double worst = 0;
  int64_t worst_index = 0;
  int64_t failures = 0;
  int64_t first_failure = 0;
  int64_t last_failure = 0;

  void add(int64_t index, double error) {
    if (error > worst) {
      worst = error;
      worst_index = index;
    }
    if (error <= limit) return;
    first_failure = failures++ == 0 ? index : std::min(first_failure, index);
    last_failure = std::max(last_failure, index);
  }
};

std::ostream& operator<<(std::ostream& out, const Tally& tally) {
  out << "worst error " << tally.worst << " (limit " << tally.limit << ") at " << tally.worst_index;
  if (tally.failures == 0) return out;
  return out << "; " << tally.failures << " fail, from " << tally.first_failure << " to "
             << tally.last_failure;
}

struct Errors {
  double overall = 0;
  Tally rows;
  Tally elements_by_row;
  Tally elements_by_column;
  int64_t not_finite = 0;
};

Errors measure(const HostMatrix& actual, const HostMatrix& expected, double tolerance) {
  const Tally elements{kElementAllowance * tolerance};
  Errors errors{0, {kRowAllowance * tolerance}, elements, elements};
  double total_error = 0;
  double total_size = 0;
  for (int64_t row = 0; row < actual.rows; ++row) {
    double size = 0;
    for (int64_t column = 0; column < actual.columns; ++column) size += std::pow(expected.at(row, column), 2);
    const double typical = std::sqrt(size / static_cast<double>(actual.columns));
    double error = 0;
    for (int64_t column = 0; column < actual.columns; ++column) {
      const double wanted = expected.at(row, column);
      const double difference = std::abs(actual.at(row, column) - wanted);
      error += difference * difference;
      errors.not_finite += std::isfinite(actual.at(row, column)) ? 0 : 1;
      errors.elements_by_row.add(row, ratio(difference, typical + std::abs(wanted)));
      errors.elements_by_column.add(column, ratio(difference, typical + std::abs(wanted)));
    }
    errors.rows.add(row, std::sqrt(ratio(error, size)));
    total_error += error;
    total_size += size;
  }
  errors.overall = std::sqrt(ratio(total_error, total_size));
  return errors;
}

std::string excerpt(const HostMatrix& matrix, int64_t row, int64_t first_column) {
  std::ostringstream text;
  for (int64_t column = first_column; column < std::min(first_column + 8, matrix.columns); ++column) {
    text << ' ' << matrix.at(row, column);
  }
  return text.str();
}

}  // namespace

HostMatrix HostMatrix::first_rows(int64_t count) const { return select_rows(index_range(0, count)); }

HostMatrix HostMatrix::select_rows(std::span<const int64_t> indices) const {
  HostMatrix selected(std::ssize(indices), columns);
  for (int64_t index = 0; index < selected.rows; ++index) {
    std::copy_n(values.begin() + indices[index] * columns, columns, selected.row(index).begin());
  }
  return selected;
}

HostMatrix HostMatrix::select_columns(std::span<const int64_t> indices) const {
  HostMatrix selected(rows, std::ssize(indices));
  for (int64_t index = 0; index < rows; ++index) {
    std::ranges::transform(indices, selected.row(index).begin(),
                           [&](int64_t column) { return at(index, column); });
  }
  return selected;
}

std::vector<int64_t> index_range(int64_t first, int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

float round_to_bfloat16(float value) { return BFloat16::decode(BFloat16::encode(value)); }

HostMatrix random_matrix(int64_t rows, int64_t columns, uint64_t seed, float deviation, float mean) {
  HostMatrix matrix(rows, columns);
  for (size_t index = 0; index < matrix.values.size(); ++index) {
    const uint64_t bits = random_bits(seed, index);
    const uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    const float standard = (static_cast<float>(sum) * 0x1p-16F - 2) * std::sqrt(3.0F);
    matrix.values[index] = round_to_bfloat16(mean + deviation * standard);
  }
  return matrix;
}

double relative_error(const HostMatrix& actual, const HostMatrix& expected) {
  return measure(actual, expected, 0).overall;
}

testing::AssertionResult is_close(const HostMatrix& actual, const HostMatrix& expected, double tolerance) {
  if (actual.rows != expected.rows || actual.columns != expected.columns) {
    return testing::AssertionFailure() << "the shapes differ";
  }
  const Errors errors = measure(actual, expected, tolerance);
  if (errors.overall <= tolerance && errors.rows.failures == 0 && errors.elements_by_row.failures == 0) {
    return testing::AssertionSuccess();
  }
  const int64_t row = errors.elements_by_row.worst_index;
  const int64_t column = errors.elements_by_column.worst_index / 4 * 4;
  std::ostringstream text;
  text << "[" << actual.rows << ", " << actual.columns << "] has relative L2 error " << errors.overall
       << " (limit " << tolerance << ") and " << errors.not_finite << " values that are not finite"
       << "\n  whole rows: " << errors.rows << "\n  elements, by row: " << errors.elements_by_row
       << "\n  elements, by column: " << errors.elements_by_column << "\n  row " << row << " from column "
       << column << ":\n    actual  " << excerpt(actual, row, column) << "\n    expected"
       << excerpt(expected, row, column) << "\n";
  return testing::AssertionFailure() << text.str();
}

}  // namespace nybble::test
