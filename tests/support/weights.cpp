#include "tests/support/weights.h"

#include <cmath>
#include <cstring>
#include <utility>

#include "nybble/core/error.h"
#include "tests/support/host_matrix.h"

namespace nybble::test {

void TestWeights::add(OwnedWeightMatrix matrix) {
  storage.push_back(std::make_shared<OwnedWeightMatrix>(std::move(matrix)));
  stack.matrices.push_back(storage.back()->matrix);
  stack.format = resident_format(stack.matrices.back().format);
}

TestWeights& TestWeights::with_bias(float deviation) {
  const WeightShape shape = stack.shape();
  stack.bias = random_matrix(shape.experts, shape.rows, shape.rows, deviation).values;
  return *this;
}

TestWeights generated_weights(const WeightShape& shape, uint64_t seed, std::vector<int64_t> parts) {
  if (parts.empty()) parts.assign(shape.gated ? 2 : 1, shape.outputs());
  TestWeights weights{{.format = shape.format, .experts = shape.experts, .gated = shape.gated}, {}};
  for (int64_t index = 0; index < shape.experts * std::ssize(parts); ++index) {
    const float size = 0.7F + 0.2F * static_cast<float>(index % 5);
    const WeightRecipe recipe{random_bits(seed, index), size / std::sqrt(static_cast<float>(shape.columns))};
    weights.stack.matrices.push_back(WeightMatrix::generated(
        concat("matrix ", index), shape.format, parts[index % parts.size()], shape.columns, recipe));
  }
  return weights;
}

TestWeights random_weights(const WeightShape& shape, uint64_t seed, std::vector<int64_t> parts) {
  TestWeights weights = generated_weights(shape, seed, std::move(parts));
  for (const WeightMatrix& matrix : std::exchange(weights.stack.matrices, {}))
    weights.add(materialize(matrix));
  return weights;
}

OwnedWeightMatrix fp4_matrix(WeightFormat format, int64_t rows, int64_t columns, const ByteAt& code,
                             const ByteAt& scale, float global_scale) {
  OwnedWeightMatrix owned("patterned", format, rows, columns);
  owned.matrix.global_scale = global_scale;
  const int64_t blocks = columns / block_size(format);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += 2) {
      owned.values[(row * columns + column) / 2] =
          static_cast<std::byte>(code(row, column) | code(row, column + 1) << 4);
    }
    for (int64_t block = 0; block < blocks; ++block) owned.scales[row * blocks + block] = scale(row, block);
  }
  return owned;
}

OwnedWeightMatrix diagonal_matrix(WeightFormat format, int64_t size, float value) {
  if (!is_fp4(format)) {
    HostMatrix values(size, size);
    for (int64_t index = 0; index < size; ++index) values.at(index, index) = value;
    return convert(WeightMatrix::dense("diagonal", WeightFormat::kFloat32, size, size, values.values.data()),
                   format);
  }
  const uint8_t code = E2M1::encode(value);
  const uint8_t one = format == WeightFormat::kNvfp4 ? E4M3::encode(1) : UE8M0::encode_ceiling(1);
  return fp4_matrix(
      format, size, size, [&](int64_t row, int64_t column) { return row == column ? code : 0; },
      [&](int64_t, int64_t) { return one; });
}

OwnedWeightMatrix generate_rows(const WeightMatrix& matrix, std::span<const int64_t> rows) {
  OwnedWeightMatrix owned(matrix.name, matrix.format, std::ssize(rows), matrix.columns);
  owned.matrix.global_scale = matrix.global_scale;
  const int64_t words = matrix.row_stride / 8;
  const int64_t blocks = matrix.scale_row_stride;
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    for (int64_t word = 0; word < words; ++word) {
      const uint64_t values =
          generated_values(matrix.recipe.value(), matrix.format, rows[index] * words + word);
      std::memcpy(&owned.values[8 * (index * words + word)], &values, 8);
    }
    for (int64_t block = 0; block < blocks; ++block) {
      owned.scales[index * blocks + block] =
          generated_scale(matrix.recipe.value(), matrix.format, rows[index] * blocks + block);
    }
  }
  return owned;
}

}  // namespace nybble::test
