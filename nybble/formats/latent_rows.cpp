#include "nybble/formats/latent_rows.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "nybble/formats/code_values.h"
#include "nybble/formats/fp4_block.h"

namespace nybble {
namespace {

// Marks the row unless every value is finite.
bool marks_as_nan(std::span<const float> values, std::span<uint8_t> row) {
  if (std::isfinite(largest_magnitude(values.data(), std::ssize(values)))) return false;
  std::ranges::fill(row, kKvNanMark);
  return true;
}

template <size_t kSize>
std::array<float, kSize> bounded(std::span<const float> values, int block) {
  std::array<float, kSize> result;
  std::ranges::transform(values.subspan(block * kSize, kSize), result.begin(), bound_kv_value);
  return result;
}

}  // namespace

void LatentRow::encode(std::span<const float> values, uint8_t* row) const {
  if (!is_quantized(format)) return encode_kv_row(format, 1, values, {row});
  if (marks_as_nan(values, std::span(row, bytes()))) return;
  for (int block = 0; block < codes() / kBlock; ++block) {
    const auto elements = bounded<kBlock>(values, block);
    const uint8_t scale = row[scales_offset() + block] =
        encode_scale(largest_magnitude(elements.data(), kBlock));
    std::ranges::transform(elements, row + block * kBlock,
                           [step = UE8M0::decode(scale)](float value) { return E4M3::encode(value / step); });
  }
  encode_kv_row(KvFormat::kBFloat16, 1, values.subspan(codes()), {row + codes()});
}

void LatentRow::decode(uint8_t* row, std::span<float> values) const {
  const auto plain = [&](KvFormat stored, int first) {
    decode_kv_row(stored, 1, {row + first}, values.subspan(first));
  };
  if (!is_quantized(format)) return plain(format, 0);
  const auto& value_of = code_values<E4M3>();
  for (int first = 0; first < codes(); first += kBlock) {
    const float step = UE8M0::decode(row[scales_offset() + first / kBlock]);
    for (int index = first; index < first + kBlock; ++index) values[index] = value_of[row[index]] * step;
  }
  plain(KvFormat::kBFloat16, codes());
}

void IndexRow::encode(std::span<const float> values, uint8_t* row) const {
  if (!is_quantized(format)) return encode_kv_row(format, 1, values, {row});
  if (marks_as_nan(values, std::span(row, bytes()))) return;
  for (int block = 0; block < dimension / kBlock; ++block) {
    const auto elements = bounded<kBlock>(values, block);
    const uint8_t scale = row[scales_offset() + block] =
        encode_scale(largest_magnitude(elements.data(), kBlock));
    Mxfp4Block::quantize(elements.data(), scale, row + block * kBlock / 2);
  }
}

void IndexRow::decode(uint8_t* row, std::span<float> values) const {
  if (!is_quantized(format)) return decode_kv_row(format, 1, {row}, values);
  for (int first = 0; first < dimension; first += kBlock)
    Mxfp4Block::dequantize(row + first / 2, row[scales_offset() + first / kBlock], &values[first]);
}

}  // namespace nybble
