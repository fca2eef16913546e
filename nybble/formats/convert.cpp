// Rounds plain weights to a format that devices hold.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>

#include "nybble/core/error.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/fp4_block.h"
#include "nybble/formats/weight_matrix.h"

namespace nybble {
namespace {

// Rows that are read together. In a transposed matrix, one column of them fills a cache line.
constexpr int64_t kBandRows = 32;

// A copy of a transposed band, in `storage`, whose rows are contiguous.
template <class Element>
WeightMatrix untranspose(const WeightMatrix& band, std::vector<std::byte>& storage) {
  constexpr int64_t kSize = sizeof(Element);
  const int64_t row_stride = round_up(band.columns * kSize, 128) + 64;  // spreads rows over the cache's sets
  storage.resize(band.rows * row_stride);
  for (int64_t column = 0; column < band.columns; ++column) {
    const std::byte* source = band.values + column * band.column_stride;
    std::byte* target = storage.data() + column * kSize;
    for (int64_t row = 0; row < band.rows; ++row) {
      std::memcpy(target + row * row_stride, source + row * band.row_stride, kSize);
    }
  }
  WeightMatrix copy = WeightMatrix::dense(band.name, band.format, band.rows, band.columns, storage.data());
  copy.row_stride = row_stride;
  return copy;
}

// Calls visit(row, its values) for every row, on all threads.
void for_each_row(const WeightMatrix& matrix, const std::function<void(int64_t, const float*)>& visit) {
  parallel_for(matrix.rows, kBandRows, [&](int64_t begin, int64_t end) {
    WeightMatrix band = matrix.slice_rows(begin, end - begin);
    std::vector<std::byte> storage;
    if (band.column_stride != 0) {
      band = band.format == WeightFormat::kFloat32 ? untranspose<uint32_t>(band, storage)
                                                   : untranspose<uint16_t>(band, storage);
    }
    std::vector<float> values(matrix.columns);
    for (int64_t row = begin; row < end; ++row) {
      decode_row(band, row - begin, values);
      visit(row, values.data());
    }
  });
}

// The largest magnitude in the matrix. Refuses infinity and NaN, which no quantised weight may be.
float finite_magnitude(const WeightMatrix& matrix, WeightFormat format) {
  std::vector<float> magnitudes(matrix.rows);
  for_each_row(matrix, [&](int64_t row, const float* values) {
    magnitudes[row] = largest_magnitude(values, matrix.columns);
  });
  for (int64_t row = 0; row < matrix.rows; ++row) {
    require(std::isfinite(magnitudes[row]), matrix.name, " cannot be quantised to ", name_of(format),
            ": row ", row, " holds ", std::isnan(magnitudes[row]) ? "NaN" : "an infinite weight");
  }
  return largest_magnitude(magnitudes.data(), matrix.rows);
}

void round_to_bfloat16(const WeightMatrix& matrix, OwnedWeightMatrix& result) {
  for_each_row(matrix, [&, columns = matrix.columns](int64_t row, const float* values) {
    auto* codes = reinterpret_cast<uint16_t*>(result.values.data()) + row * columns;
    std::transform(values, values + columns, codes, [](float value) { return BFloat16::encode(value); });
  });
}

// One scale a row is enough: E4M3's relative error is the same over a range of 28,000 to 1.
void round_to_fp8(const WeightMatrix& matrix, OwnedWeightMatrix& result) {
  result.add_fp8_scales(1, 1);
  for_each_row(matrix, [&, columns = matrix.columns](int64_t row, const float* values) {
    const float scale = result.fp8_scales[row] =
        std::max(largest_magnitude(values, columns) / E4M3::kMax, std::numeric_limits<float>::min());
    auto* codes = reinterpret_cast<uint8_t*>(result.values.data()) + row * columns;
    std::transform(values, values + columns, codes,
                   [scale](float value) { return E4M3::encode(value / scale); });
  });
}

// quantize_block(values, codes) writes one block's codes and returns its scale.
template <class QuantizeBlock>
void quantize(const WeightMatrix& matrix, OwnedWeightMatrix& result, QuantizeBlock quantize_block) {
  const int64_t size = block_size(result.matrix.format);
  const int64_t blocks = matrix.columns / size;
  for_each_row(matrix, [&](int64_t row, const float* values) {
    auto* codes = reinterpret_cast<uint8_t*>(result.values.data() + row * result.matrix.row_stride);
    for (int64_t block = 0; block < blocks; ++block) {
      result.scales[row * blocks + block] = quantize_block(values + block * size, codes + block * size / 2);
    }
  });
}

}  // namespace

float nvfp4_global_scale(std::span<const WeightMatrix> matrices) {
  float magnitude = 0;
  for (const WeightMatrix& matrix : matrices) {
    if (is_quantized(matrix.format) || matrix.recipe) continue;
    magnitude = std::max(magnitude, finite_magnitude(matrix, WeightFormat::kNvfp4));
  }
  const float power_of_two = UE8M0::decode(UE8M0::encode_ceiling(Nvfp4Block::global_scale(magnitude)));
  return std::min(power_of_two, Nvfp4Block::global_scale(std::numeric_limits<float>::max()));
}

OwnedWeightMatrix convert(const WeightMatrix& matrix, WeightFormat format,
                          std::optional<float> shared_scale) {
  require(format == resident_format(format), matrix.name, " cannot be converted to ", name_of(format));
  require(!is_quantized(matrix.format), matrix.name, " is already quantised, to ", name_of(matrix.format));
  require_whole_blocks(matrix, format);
  if (matrix.recipe) return convert(materialize(matrix).matrix, format);

  OwnedWeightMatrix result(matrix.name, format, matrix.rows, matrix.columns);
  if (format == WeightFormat::kBFloat16) {
    round_to_bfloat16(matrix, result);
    return result;
  }
  // Refuses weights that are not finite, as nvfp4_global_scale() does for NVFP4.
  if (format != WeightFormat::kNvfp4) finite_magnitude(matrix, format);
  if (format == WeightFormat::kFp8) {
    round_to_fp8(matrix, result);
  } else if (format == WeightFormat::kNvfp4) {
    const float global_scale = result.matrix.global_scale =
        shared_scale ? *shared_scale : nvfp4_global_scale({&matrix, 1});
    quantize(matrix, result, [global_scale](const float* values, uint8_t* codes) {
      const uint8_t scale = Nvfp4Block::least_error_scale(values, global_scale);
      Nvfp4Block::quantize(values, scale, global_scale, codes);
      return scale;
    });
  } else {
    quantize(matrix, result, [](const float* values, uint8_t* codes) {
      const uint8_t scale = Mxfp4Block::least_error_scale(values);
      Mxfp4Block::quantize(values, scale, codes);
      return scale;
    });
  }
  return result;
}

}  // namespace nybble
