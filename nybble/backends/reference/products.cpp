// The operations that read packed weights: embedding, linear and MoE.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "nybble/backends/host/routing.h"
#include "nybble/backends/reference/operations.h"
#include "nybble/backends/reference/weights.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/fp8_activations.h"

namespace nybble::reference {
namespace {

using Row = std::vector<double>;
using Rows = std::vector<Row>;

Row read_row(const MatrixView& matrix, int64_t row) {
  return {matrix.row<float>(row), matrix.row<float>(row) + matrix.columns};
}

void write_rows(const Rows& rows, const MatrixView& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) std::ranges::copy(rows[row], matrix.row<float>(row));
}

// inputs [tokens, columns] → [tokens, rows]. Each row of weights is decoded once, for all tokens.
Rows multiply(const Rows& inputs, const PackedWeight& weight, int64_t expert) {
  const WeightShape& shape = weight.shape;
  Rows products(inputs.size(), Row(shape.rows));
  const int64_t rows_per_task = ceil_div(int64_t{1} << 18, shape.columns * std::ssize(inputs));
  parallel_for(shape.rows, rows_per_task, [&](int64_t begin, int64_t end) {
    std::vector<float> weights(shape.columns);
    for (int64_t row = begin; row < end; ++row) {
      unpack_row(weight, expert, row, weights);
      const double bias = weight.bias != nullptr ? weight.bias[expert * shape.rows + row] : 0;
      for (size_t token = 0; token < inputs.size(); ++token) {
        products[token][row] =
            std::transform_reduce(weights.begin(), weights.end(), inputs[token].begin(), bias);
      }
    }
  });
  return products;
}

// [tokens, gate half and up half] → [tokens, one half]
Rows activate(Rows rows, const GatedActivation& activation) {
  for (Row& row : rows) {
    const size_t width = row.size() / 2;
    for (size_t column = 0; column < width; ++column)
      row[column] = activation(row[column], row[width + column]);
    row.resize(width);
  }
  return rows;
}

// Rounds to E4M3 under one scale, as formats/fp8_activations.h says.
void round_to_fp8(std::span<double> values) {
  float greatest = 0;
  for (const double value : values) greatest = std::fmax(greatest, std::abs(static_cast<float>(value)));
  const float scale = fp8_activation_scale(greatest);
  for (double& value : values) {
    value = double{E4M3::decode(E4M3::encode(static_cast<float>(value) * (1 / scale)))} * scale;
  }
}

void round_blocks_to_fp8(Row& row) {
  for (size_t first = 0; first < row.size(); first += kFp8BlockColumns) {
    round_to_fp8(std::span(row).subspan(first, std::min<size_t>(kFp8BlockColumns, row.size() - first)));
  }
}

struct Visit {
  int64_t token;
  double weight;
};

// The tokens that chose each expert.
std::vector<std::vector<Visit>> route(const MoeOp& op, const RouterInput& router) {
  std::vector<std::vector<Visit>> visits(op.experts());
  std::vector<host::ExpertChoice> choices(op.slots());
  for (int64_t token = 0; token < router.values.rows; ++token) {
    host::fill_slots(op, router, token, choices.data());
    for (const host::ExpertChoice& choice : choices) {
      if (choice.expert != host::kNoExpert) visits[choice.expert].push_back({token, choice.weight});
    }
  }
  return visits;
}

}  // namespace

void run(const EmbeddingOp& op, const EmbeddingOp::Arguments& arguments) {
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const std::span<float> output(arguments.output.row<float>(token), op.table.columns);
    unpack_row(arguments.table, 0, arguments.token_ids[token], output);
    for (float& value : output) value *= op.multiplier;
  }
}

void run(const LinearOp& op, const LinearOp::Arguments& arguments) {
  Rows inputs;
  for (int64_t token = 0; token < arguments.tokens(); ++token)
    inputs.push_back(read_row(arguments.input, token));
  Rows outputs = multiply(inputs, arguments.weight, 0);
  if (op.weight.gated) outputs = activate(std::move(outputs), op.activation);
  write_rows(outputs, arguments.output);
}

void run(const MoeOp& op, const MoeOp::Arguments& arguments) {
  const auto visits = route(op, arguments.router);
  Rows sums(arguments.tokens(), Row(op.hidden()));
  for (int64_t expert = 0; expert < op.experts(); ++expert) {
    if (visits[expert].empty()) continue;
    Rows inputs;
    for (const Visit& visit : visits[expert]) inputs.push_back(read_row(arguments.input, visit.token));
    if (op.allows_fp8()) std::ranges::for_each(inputs, round_to_fp8);
    Rows activated = activate(multiply(inputs, arguments.gate_up, expert), op.activation);
    if (op.allows_fp8()) std::ranges::for_each(activated, round_blocks_to_fp8);
    const Rows outputs = multiply(activated, arguments.down, expert);
    for (size_t index = 0; index < outputs.size(); ++index) {
      const auto [token, weight] = visits[expert][index];
      for (int64_t column = 0; column < op.hidden(); ++column)
        sums[token][column] += weight * outputs[index][column];
    }
  }
  write_rows(sums, arguments.output);
}

}  // namespace nybble::reference
