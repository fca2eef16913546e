#include <algorithm>
#include <cmath>
#include <vector>

#include "nybble/backends/host/residual.h"
#include "nybble/backends/reference/operations.h"

namespace nybble::reference {

void rms_normalize(std::span<double> values, const float* weight, double epsilon) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  const double root_mean_square = std::sqrt(squares / static_cast<double>(values.size()) + epsilon);
  for (size_t index = 0; index < values.size(); ++index) values[index] *= weight[index] / root_mean_square;
}

void run(const AddNormOp& op, const AddNormOp::Arguments& arguments) {
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const int64_t row = arguments.selected_rows != nullptr ? arguments.selected_rows[token] : token;
    float* residual = host::place_for_sum(arguments, row);
    if (arguments.update.data != nullptr) {
      const auto* update = arguments.update.row<float>(row);
      for (int64_t column = 0; column < op.hidden; ++column) {
        residual[column] = static_cast<float>(residual[column] + double{op.update_scale} * update[column]);
      }
    }
    std::vector<double> values(residual, residual + op.hidden);
    rms_normalize(values, arguments.weight, op.epsilon);
    std::ranges::copy(values, arguments.output.row<float>(token));
  }
}

void run(const JoinOp& op, const JoinOp::Arguments& arguments) {
  for (const JoinOp::Part& part : std::span(arguments.parts).first(op.parts)) {
    for (int64_t token = 0; token < arguments.tokens(); ++token) {
      std::vector<double> values(part.input.row<float>(token), part.input.row<float>(token) + op.width);
      for (int64_t column = 0; part.added.data != nullptr && column < op.width; ++column)
        values[column] += part.added.row<float>(token)[column];
      if (part.weight != nullptr) rms_normalize(values, part.weight, op.epsilon);
      std::ranges::copy(values, part.output.row<float>(token));
    }
  }
}

}  // namespace nybble::reference
