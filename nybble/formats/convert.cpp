// Rounds plain weights to a format that devices hold.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>

#include "nybble/core/error.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/also_for_avx2.h"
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

NYBBLE_ALSO_FOR_AVX2 float row_magnitude(const float* values, int64_t count) {
  return largest_magnitude(values, count);
}

// The largest magnitude in the matrix. Refuses infinity and NaN, which no quantised weight may be.
float finite_magnitude(const WeightMatrix& matrix, WeightFormat format) {
  std::vector<float> magnitudes(matrix.rows);
  for_each_row(matrix, [&](int64_t row, const float* values) {
    magnitudes[row] = row_magnitude(values, matrix.columns);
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

// The E4M3 value nearest to a magnitude within its range.
float nearest_e4m3(float magnitude) {
  constexpr int32_t kLeastNormal = 0x3C800000;
  const int32_t binade = kLeastNormal + (detail::positive_part(bit_cast<int32_t>(magnitude) - kLeastNormal) &
                                         static_cast<int32_t>(detail::kFloatInfinity));
  const auto anchor = bit_cast<float>(binade + (20 << 23));  // its last place is E4M3's step in that binade
  return magnitude + anchor - anchor;
}

// A row's few largest weights make most of its error, and some scales put them nearer to codes than others.
// Doubling a scale moves no code, so the candidates span one octave, from the least that does not clip.
float least_error_fp8_scale(const float* values, int64_t count) {
  constexpr int kCount = 16;
  const float least =
      std::max(largest_magnitude(values, count) / E4M3::kMax, std::numeric_limits<float>::min());
  std::array<float, kCount> factors{};
  std::array<float, kCount> inverses{};
  std::array<float, kCount> errors{};
  for (int scale = 0; scale < kCount; ++scale) {
    factors[scale] = 1 + static_cast<float>(scale) / kCount;
    inverses[scale] = 1 / factors[scale];
  }
  for (int64_t index = 0; index < count; ++index) {
    const float magnitude = std::fabs(values[index]) / least;
#pragma GCC unroll 1  // unrolled first, it would stay scalar
    for (int scale = 0; scale < kCount; ++scale) {
      const float error = nearest_e4m3(magnitude * inverses[scale]) * factors[scale] - magnitude;
      errors[scale] += error * error;
    }
  }
  return least * factors[std::ranges::min_element(errors) - errors.begin()];
}

// One scale a row is enough: E4M3's relative error is the same over a range of 28,000 to 1.
NYBBLE_ALSO_FOR_AVX2 void round_row_to_fp8(const float* values, int64_t row, OwnedWeightMatrix& result) {
  const int64_t columns = result.matrix.columns;
  const float scale = result.fp8_scales[row] = least_error_fp8_scale(values, columns);
  auto* codes = reinterpret_cast<uint8_t*>(result.values.data()) + row * columns;
  std::transform(values, values + columns, codes,
                 [scale](float value) { return E4M3::encode(value / scale); });
}

NYBBLE_ALSO_FOR_AVX2 void quantize_row(const float* values, int64_t row, OwnedWeightMatrix& result) {
  const WeightFormat format = result.matrix.format;
  const float global_scale = result.matrix.global_scale;
  const int64_t size = block_size(format);
  const int64_t blocks = result.matrix.columns / size;
  auto* codes = reinterpret_cast<uint8_t*>(result.values.data() + row * result.matrix.row_stride);
  uint8_t* scales = result.scales.data() + row * blocks;
  // In two loops, so that encoding a block does not wait for its search.
  for (int64_t block = 0; block < blocks; ++block) {
    scales[block] = format == WeightFormat::kNvfp4
                        ? Nvfp4Block::least_error_scale(values + block * size, global_scale)
                        : Mxfp4Block::least_error_scale(values + block * size);
  }
  for (int64_t block = 0; block < blocks; ++block, values += size, codes += size / 2) {
    if (format == WeightFormat::kNvfp4) {
      Nvfp4Block::quantize(values, scales[block], global_scale, codes);
    } else {
      Mxfp4Block::quantize(values, scales[block], codes);
    }
  }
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
    result.add_fp8_scales(1, 1);
    for_each_row(matrix, [&](int64_t row, const float* values) { round_row_to_fp8(values, row, result); });
    return result;
  }
  if (format == WeightFormat::kNvfp4) {
    result.matrix.global_scale = shared_scale ? *shared_scale : nvfp4_global_scale({&matrix, 1});
  }
  for_each_row(matrix, [&](int64_t row, const float* values) { quantize_row(values, row, result); });
  return result;
}

}  // namespace nybble
