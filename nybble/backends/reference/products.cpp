// The operations that read packed weights: embedding, linear and MoE.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "nybble/backends/host/fetch_experts.h"
#include "nybble/backends/host/routing.h"
#include "nybble/backends/reference/operations.h"
#include "nybble/backends/reference/weights.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/fp4_block.h"
#include "nybble/formats/fp8_activations.h"
#include "nybble/formats/native_activations.h"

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
Rows multiply(const Rows& inputs, const PackedWeight& weight, int64_t expert, int64_t first_row,
              int64_t rows) {
  const WeightShape& shape = weight.shape;
  Rows products(inputs.size(), Row(rows));
  const int64_t rows_per_task = ceil_div(int64_t{1} << 18, shape.columns * std::ssize(inputs));
  parallel_for(rows, rows_per_task, [&](int64_t begin, int64_t end) {
    std::vector<float> weights(shape.columns);
    for (int64_t row = begin; row < end; ++row) {
      unpack_row(weight, expert, first_row + row, weights);
      const double bias = weight.bias != nullptr ? weight.bias[expert * shape.rows + first_row + row] : 0;
      for (size_t token = 0; token < inputs.size(); ++token) {
        products[token][row] =
            std::transform_reduce(weights.begin(), weights.end(), inputs[token].begin(), bias);
      }
    }
  });
  return products;
}

Rows multiply(const Rows& inputs, const PackedWeight& weight, int64_t expert) {
  return multiply(inputs, weight, expert, 0, weight.shape.rows);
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

void round_to_bfloat16(std::span<double> values) {
  for (double& value : values) value = BFloat16::decode(BFloat16::encode(static_cast<float>(value)));
}

// Rounds one block as formats/native_activations.h says.
void round_to_native(std::span<double> values, BlockFormat format, float input_scale) {
  round_to_bfloat16(values);
  const std::vector<float> block(values.begin(), values.end());
  const BlockScale scale =
      choose_scale(format, largest_magnitude(block.data(), std::ssize(block)), 1 / input_scale);
  const bool nvfp4 = format == BlockFormat::kNvfp4;
  const double step = nvfp4 ? double{E4M3::decode(scale.code)} * input_scale : UE8M0::decode(scale.code);
  for (double& value : values) {
    const float scaled = static_cast<float>(value) * scale.multiplier;
    value = step * (nvfp4 ? E2M1::decode(E2M1::encode(scaled)) : E4M3::decode(E4M3::encode(scaled)));
  }
}

// What `weight` is multiplied by. Under FP8, `fp8_columns` of a row share a scale.
Rows quantize_for(const PackedWeight& weight, Rows rows, int64_t fp8_columns) {
  const WeightShape& shape = weight.shape;
  if (shape.activations == Activations::kAsGiven) return rows;
  const bool fp8 = shape.activations == Activations::kFp8;
  const BlockFormat format = native_activation_format(shape.format);
  const int64_t size = fp8 ? fp8_columns : block_size(format);
  for (Row& row : rows) {
    for (int64_t first = 0; first < shape.columns; first += size) {
      const auto block = std::span(row).subspan(first, std::min(size, shape.columns - first));
      fp8 ? round_to_fp8(block) : round_to_native(block, format, weight.input_scale);
    }
  }
  return rows;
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
    unpack_row(arguments.table, 0, arguments.row_of(token), output);
    for (float& value : output) value *= op.multiplier;
    for (int copy = 1; copy < op.copies; ++copy)
      std::ranges::copy(output, output.data() + copy * output.size());
  }
}

void run(const LinearOp& op, const LinearOp::Arguments& arguments) {
  if (op.norm) run(*op.norm, arguments.norm);
  const int64_t columns = op.weight.columns;
  const int64_t width = op.weight.outputs() / op.groups;
  for (int64_t group = 0; group < op.groups; ++group) {
    Rows inputs;
    for (int64_t token = 0; token < arguments.tokens(); ++token)
      inputs.push_back(read_row(arguments.input.slice_columns(group * columns, columns), token));
    Rows outputs = multiply(quantize_for(arguments.weight, inputs, columns), arguments.weight, 0,
                            group * op.group_rows(), op.group_rows());
    if (op.weight.gated) outputs = activate(std::move(outputs), op.activation);
    write_rows(outputs, arguments.output.slice_columns(group * width, width));
  }
}

void run(const MoeOp& op, const MoeOp::Arguments& arguments) {
  const auto visits = route(op, arguments.router);
  Rows sums(arguments.tokens(), Row(op.hidden()));
  for (const int32_t expert : host::experts_in_router_order(op, arguments.router.expert_map)) {
    if (visits[expert].empty()) continue;
    Rows inputs;
    for (const Visit& visit : visits[expert]) inputs.push_back(read_row(arguments.input, visit.token));
    Rows sides = multiply(quantize_for(arguments.gate_up, inputs, op.hidden()), arguments.gate_up, expert);
    if (is_native_fp4(op.activations()) && op.activation == GatedActivation{}) {
      std::ranges::for_each(sides, round_to_bfloat16);
    }
    const Rows activated = quantize_for(arguments.down, activate(sides, op.activation), kFp8BlockColumns);
    const Rows outputs = multiply(activated, arguments.down, expert);
    for (size_t index = 0; index < outputs.size(); ++index) {
      const auto [token, weight] = visits[expert][index];
      for (int64_t column = 0; column < op.hidden(); ++column)
        sums[token][column] += weight * outputs[index][column];
    }
  }
  for (int64_t token = 0; op.adds_shared_output && token < arguments.tokens(); ++token) {
    const double weight = host::shared_weight(op, arguments.router, token);
    for (int64_t column = 0; column < op.hidden(); ++column)
      sums[token][column] += weight * arguments.shared_output.row<float>(token)[column];
  }
  write_rows(sums, arguments.output);
}

void run(const FetchExpertsOp& op, const FetchExpertsOp::Arguments& arguments) {
  host::fetch_experts(op, arguments);
}

}  // namespace nybble::reference
