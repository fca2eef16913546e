#include <algorithm>

#include "nybble/backends/host/expert_rows.h"
#include "nybble/backends/reference/operations.h"
#include "nybble/backends/reference/rows.h"
#include "nybble/formats/fp4_block.h"

namespace nybble::reference {
namespace {

std::vector<double> silu_and_mul(const std::vector<double>& halves, GatedActivation activation = {}) {
  std::vector<double> products(halves.size() / 2);
  for (size_t column = 0; column < products.size(); ++column) {
    products[column] = activation(halves[column], halves[products.size() + column]);
  }
  return products;
}

std::vector<float> values_to_quantize(const QuantizeOp& op, const MatrixView& input, int64_t row) {
  std::vector<double> values = read_row(input, row);
  if (op.silu_and_mul) values = round_row(silu_and_mul(values), op.dtype);
  return {values.begin(), values.end()};
}

// `codes` starts as zeros.
void encode(BlockFormat format, float value, uint8_t* codes, int64_t column) {
  if (format == BlockFormat::kMxfp8) {
    codes[column] = E4M3::encode(value);
  } else {
    codes[column / 2] |= E2M1::encode(value) << column % 2 * 4;
  }
}

float decode(BlockFormat format, const uint8_t* codes, int64_t column) {
  if (format == BlockFormat::kMxfp8) return E4M3::decode(codes[column]);
  return E2M1::decode(codes[column / 2] >> column % 2 * 4 & 15);
}

}  // namespace

void run(const SiluAndMulOp& op, const SiluAndMulOp::Arguments& arguments) {
  for (int64_t row = 0; row < arguments.tokens(); ++row) {
    write_row(arguments.output, row, silu_and_mul(read_row(arguments.input, row), {.limit = op.limit}));
  }
}

void run(const QuantizeOp& op, const QuantizeOp::Arguments& arguments) {
  const BlockScaledShape& shape = op.shape;
  const BlockScaledView& output = arguments.output;
  const host::ExpertRows rows(shape, output, arguments.tokens());
  const int size = block_size(shape.format);
  std::fill_n(output.codes, arguments.tokens() * shape.row_bytes(), 0);
  std::fill_n(output.scales, output.scale_rows * shape.scale_columns(), 0);
  for (int64_t row = 0; row < arguments.tokens(); ++row) {
    const auto place = rows.find(row);
    if (!place) continue;
    const std::vector<float> values = values_to_quantize(op, arguments.input, row);
    for (int64_t first = 0; first < op.width(); first += size) {
      const BlockScale scale =
          choose_scale(shape.format, largest_magnitude(&values[first], size), place->global_scale);
      output.scales[shape.scale_offset(place->scale_row, first / size)] = scale.code;
      for (int64_t column = first; column < first + size; ++column) {
        encode(shape.format, values[column] * scale.multiplier, output.codes + row * shape.row_bytes(),
               column);
      }
    }
  }
}

void run(const DequantizeOp& op, const DequantizeOp::Arguments& arguments) {
  const BlockScaledShape& shape = op.shape;
  const BlockScaledView& input = arguments.input;
  const host::ExpertRows rows(shape, input, arguments.tokens());
  for (int64_t row = 0; row < arguments.tokens(); ++row) {
    std::vector<double> values(shape.columns);
    const auto place = rows.find(row);
    for (int64_t column = 0; place && column < shape.columns; ++column) {
      const uint8_t scale =
          input.scales[shape.scale_offset(place->scale_row, column / block_size(shape.format))];
      values[column] = saturate(decode(shape.format, input.codes + row * shape.row_bytes(), column) *
                                    block_step(shape.format, scale, place->global_scale),
                                op.dtype);
    }
    write_row(arguments.output, row, values);
  }
}

}  // namespace nybble::reference
