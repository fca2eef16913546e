#include "nybble/formats/weight_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "nybble/core/error.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/also_for_avx2.h"
#include "nybble/formats/code_values.h"
#include "nybble/formats/fp4_block.h"

namespace nybble {
namespace {

template <class Stored, class Decode>
void decode_plain_row(const WeightMatrix& matrix, int64_t row, std::span<float> values, Decode decode) {
  const std::byte* source = matrix.values + row * matrix.row_stride;
  const auto decode_with = [&](auto stride) {
    for (int64_t column = 0; column < matrix.columns; ++column) {
      Stored stored;
      std::memcpy(&stored, source + column * stride, sizeof(stored));
      values[column] = decode(stored);
    }
  };
  if (matrix.column_stride != 0) return decode_with(matrix.column_stride);
  decode_with(std::integral_constant<int64_t, sizeof(Stored)>{});  // a constant stride vectorises
}

void decode_fp4_row(const WeightMatrix& matrix, int64_t row, std::span<float> values) {
  const auto* codes = reinterpret_cast<const uint8_t*>(matrix.values + row * matrix.row_stride);
  const uint8_t* scales = matrix.scales + row * matrix.scale_row_stride;
  for (int64_t first = 0; first < matrix.columns; first += block_size(matrix.format), ++scales) {
    if (matrix.format == WeightFormat::kNvfp4) {
      Nvfp4Block::dequantize(codes + first / 2, *scales, matrix.global_scale, &values[first]);
    } else {
      Mxfp4Block::dequantize(codes + first / 2, *scales, &values[first]);
    }
  }
}

void decode_fp8_row(const WeightMatrix& matrix, int64_t row, std::span<float> values) {
  const auto* codes = reinterpret_cast<const uint8_t*>(matrix.values + row * matrix.row_stride);
  const auto& value_of = code_values<E4M3>();
  for (int64_t first = 0; first < matrix.columns; first += kFp8WeightBlock) {
    const float scale = matrix.fp8_scales.at(row, first / kFp8WeightBlock);
    std::transform(codes + first, codes + std::min(first + kFp8WeightBlock, matrix.columns), &values[first],
                   [&, scale](uint8_t code) { return value_of[code] * scale; });
  }
}

// Kernels expand E4M3 by moving bits, which would turn a NaN into 480.
void check_fp8(const WeightMatrix& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t block = 0; block < matrix.fp8_scales.scales_per_row; ++block) {
      const float scale = matrix.fp8_scales.at(row, block);
      require(std::isfinite(scale * E4M3::kMax), matrix.name, " has a scale of ", scale, " in row ", row,
              ", which does not give finite weights");
    }
    const auto* codes = reinterpret_cast<const uint8_t*>(matrix.values + row * matrix.row_stride);
    uint8_t greatest = 0;
    for (int64_t column = 0; column < matrix.columns; ++column) {
      greatest = std::max<uint8_t>(greatest, codes[column] & 0x7F);
    }
    require(!E4M3::is_nan(greatest), matrix.name, " holds NaN in row ", row);
  }
}

// Magnitudes order as their bits do, with infinity and then NaN last. `Bits` is signed, because SSE2 has a
// maximum only for signed 16-bit numbers.
template <class Bits>
Bits greatest_magnitude(const std::byte* values, int64_t count) {
  Bits greatest = 0;
#pragma GCC unroll 4
  for (int64_t index = 0; index < count; ++index) {
    Bits bits;
    std::memcpy(&bits, values + index * sizeof(bits), sizeof(bits));
    greatest = std::max<Bits>(greatest, bits & std::numeric_limits<Bits>::max());
  }
  return greatest;
}

NYBBLE_ALSO_FOR_AVX2 float greatest_magnitude(WeightFormat format, const std::byte* values, int64_t count) {
  if (format == WeightFormat::kFloat32) return bit_cast<float>(greatest_magnitude<int32_t>(values, count));
  const auto code = static_cast<uint16_t>(greatest_magnitude<int16_t>(values, count));
  return format == WeightFormat::kFloat16 ? Float16::decode(code) : BFloat16::decode(code);
}

bool is_zero_mxfp4_block(const WeightMatrix& matrix, int64_t row, int64_t block) {
  const std::byte* codes = matrix.values + row * matrix.row_stride + block * 16;
  return std::all_of(codes, codes + 16,
                     [](std::byte pair) { return (pair & std::byte{0x77}) == std::byte{}; });
}

}  // namespace

WeightMatrix WeightMatrix::dense(std::string name, WeightFormat format, int64_t rows, int64_t columns,
                                 const void* values, const uint8_t* scales, float global_scale) {
  return {.name = std::move(name),
          .format = format,
          .rows = rows,
          .columns = columns,
          .values = static_cast<const std::byte*>(values),
          .row_stride = value_bytes(format, columns),
          .scales = scales,
          .scale_row_stride = scale_bytes(format, columns),
          .global_scale = global_scale};
}

WeightMatrix WeightMatrix::generated(std::string name, WeightFormat format, int64_t rows, int64_t columns,
                                     WeightRecipe recipe) {
  WeightMatrix matrix = dense(std::move(name), resident_format(format), rows, columns, nullptr, nullptr,
                              generated_global_scale(recipe, format));
  matrix.recipe = recipe;
  return matrix;
}

WeightMatrix WeightMatrix::slice_rows(int64_t first, int64_t count, int64_t step) const {
  require(!recipe, name, " is generated and cannot be sliced");
  require(first >= 0 && count > 0 && step > 0 && first + (count - 1) * step < rows, name, " has only ", rows,
          " rows");
  WeightMatrix slice = *this;
  slice.rows = count;
  slice.values += first * row_stride;
  slice.row_stride *= step;
  if (scales != nullptr) slice.scales += first * scale_row_stride;
  slice.scale_row_stride *= step;
  slice.fp8_scales.first_row += first * fp8_scales.row_step;
  slice.fp8_scales.row_step *= step;
  return slice;
}

OwnedWeightMatrix::OwnedWeightMatrix(std::string name, WeightFormat format, int64_t rows, int64_t columns)
    : values(value_bytes(format, rows * columns)), scales(scale_bytes(format, rows * columns)) {
  matrix = WeightMatrix::dense(std::move(name), format, rows, columns, values.data(), scales.data());
}

void OwnedWeightMatrix::add_fp8_scales(int64_t rows_per_scale, int64_t scales_per_row) {
  fp8_scales.assign(ceil_div(matrix.rows, rows_per_scale) * scales_per_row, 0);
  matrix.fp8_scales = {.data = reinterpret_cast<const std::byte*>(fp8_scales.data()),
                       .rows_per_scale = rows_per_scale,
                       .scales_per_row = scales_per_row};
}

void ExponentRange::include(ExponentRange other) {
  least = std::min(least, other.least);
  greatest = std::max(greatest, other.greatest);
}

void require_whole_blocks(const WeightMatrix& matrix, WeightFormat format) {
  require(matrix.columns % block_size(format) == 0, matrix.name, " has ", matrix.columns,
          " input columns, but ", name_of(format), " needs a multiple of its block size, ",
          block_size(format));
}

ExponentRange check_scales(const WeightMatrix& matrix) {
  if (matrix.format == WeightFormat::kFp8 && !matrix.recipe) check_fp8(matrix);
  if (!is_fp4(matrix.format)) return {};
  const bool nvfp4 = matrix.format == WeightFormat::kNvfp4;
  require(std::isfinite(matrix.global_scale), "the global scale of ", matrix.name, " is ",
          matrix.global_scale, ", which is not a finite number");
  if (matrix.recipe) {
    const uint8_t top = generated_top_exponent(*matrix.recipe);
    return nvfp4 ? ExponentRange{} : ExponentRange{static_cast<uint8_t>(top - 1), top};
  }
  ExponentRange range;
  const int64_t blocks = scale_bytes(matrix.format, matrix.columns);
  const uint8_t magnitude_mask = nvfp4 ? 0x7F : 0xFF;  // in both formats, NaN is the greatest magnitude
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const uint8_t* scales = matrix.scales + row * matrix.scale_row_stride;
    uint8_t least = 255;
    uint8_t greatest = 0;
    for (int64_t block = 0; block < blocks; ++block) {
      least = std::min(least, scales[block]);
      greatest = std::max<uint8_t>(greatest, scales[block] & magnitude_mask);
    }
    require(greatest != magnitude_mask, matrix.name, " has a NaN block scale in row ", row);
    if (nvfp4) continue;
    range.greatest = std::max(range.greatest, greatest);
    for (int64_t block = 0; least < range.least && block < blocks; ++block) {
      if (scales[block] < range.least && !is_zero_mxfp4_block(matrix, row, block))
        range.least = scales[block];
    }
  }
  return range;
}

void require_finite(const WeightMatrix& matrix) {
  if (is_quantized(matrix.format) || matrix.recipe) return;
  if (matrix.column_stride != 0) return require_finite(convert(matrix, WeightFormat::kBFloat16).matrix);
  constexpr int64_t kValuesPerTask = 1 << 16;
  std::vector<float> magnitudes(matrix.rows);
  parallel_for(matrix.rows, ceil_div(kValuesPerTask, matrix.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      magnitudes[row] =
          greatest_magnitude(matrix.format, matrix.values + row * matrix.row_stride, matrix.columns);
    }
  });
  for (int64_t row = 0; row < matrix.rows; ++row) {
    require(std::isfinite(magnitudes[row]), matrix.name, " holds ",
            std::isnan(magnitudes[row]) ? "NaN" : "an infinite weight", " in row ", row);
  }
}

void decode_row(const WeightMatrix& matrix, int64_t row, std::span<float> values) {
  switch (matrix.format) {
    case WeightFormat::kNvfp4:
    case WeightFormat::kMxfp4:
      return decode_fp4_row(matrix, row, values);
    case WeightFormat::kFp8:
      return decode_fp8_row(matrix, row, values);
    case WeightFormat::kBFloat16:
      return decode_plain_row<uint16_t>(matrix, row, values,
                                        [](auto code) { return BFloat16::decode(code); });
    case WeightFormat::kFloat16:
      return decode_plain_row<uint16_t>(matrix, row, values, [](auto code) { return Float16::decode(code); });
    case WeightFormat::kFloat32:
      return decode_plain_row<float>(matrix, row, values, [](float value) { return value; });
  }
}

OwnedWeightMatrix materialize(const WeightMatrix& matrix) {
  require(matrix.recipe.has_value(), matrix.name, " is not a generated matrix");
  const WeightRecipe recipe = *matrix.recipe;
  OwnedWeightMatrix owned(matrix.name, matrix.format, matrix.rows, matrix.columns);
  owned.matrix.global_scale = matrix.global_scale;
  owned.matrix.input_scale = kGeneratedInputScale;
  constexpr int64_t kGrain = 1 << 14;
  const int64_t bytes = std::ssize(owned.values);
  const bool fp8 = matrix.format == WeightFormat::kFp8;
  parallel_for(ceil_div(bytes, 8), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const uint64_t values =
          fp8 ? generated_fp8_values(recipe, index) : generated_values(recipe, matrix.format, index);
      std::memcpy(&owned.values[8 * index], &values, std::min<int64_t>(8, bytes - 8 * index));
    }
  });
  parallel_for(std::ssize(owned.scales), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      owned.scales[index] = generated_scale(recipe, matrix.format, index);
    }
  });
  if (fp8) owned.add_fp8_scales(kFp8WeightBlock, fp8_blocks(matrix.columns));
  for (int64_t index = 0; index < std::ssize(owned.fp8_scales); ++index) {
    owned.fp8_scales[index] = generated_fp8_scale(recipe, index);
  }
  return owned;
}

}  // namespace nybble
