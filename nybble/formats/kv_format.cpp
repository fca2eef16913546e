#include "nybble/formats/kv_format.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "nybble/core/error.h"
#include "nybble/formats/code_values.h"

namespace nybble {
namespace {

float largest_bounded_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(bound_kv_value(value)));
  return largest;
}

void store_code(KvFormat format, uint8_t* codes, size_t index, uint8_t code) {
  if (code_bits(format) == 8) {
    codes[index] = code;
  } else {
    codes[index / 2] = index % 2 == 0 ? code : static_cast<uint8_t>(codes[index / 2] | code << 4);
  }
}

uint8_t load_code(KvFormat format, const uint8_t* codes, size_t index) {
  return code_bits(format) == 8 ? codes[index] : codes[index / 2] >> index % 2 * 4 & 15;
}

const std::array<float, 256>& code_values_of(KvFormat format) {
  if (code_bits(format) == 4) return code_values<E2M1>();
  return format == KvFormat::kFp8E5m2 ? code_values<E5M2>() : code_values<E4M3>();
}

void quantize_row(KvFormat format, float tensor_scale, std::span<const float> values, KvRow row) {
  const size_t size = block_size(format) > 0 ? block_size(format) : values.size();
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    std::fill_n(row.codes, values.size() * code_bits(format) / 8, kKvNanMark);
    if (block_size(format) > 0) std::fill_n(row.scales, values.size() / size, kKvNanMark);
    return;
  }
  for (size_t first = 0; first < values.size(); first += size) {
    float step = tensor_scale;
    if (block_size(format) > 0) {
      const float magnitude = largest_bounded_magnitude(values.subspan(first, size));
      row.scales[first / size] = encode_kv_scale(format, magnitude, tensor_scale);
      step *= decode_kv_scale(format, row.scales[first / size]);
    }
    for (size_t index = first; index < first + size; ++index) {
      store_code(format, row.codes, index, encode_kv_code(format, bound_kv_value(values[index]), step));
    }
  }
}

void dequantize_row(KvFormat format, float tensor_scale, KvRow row, std::span<float> values) {
  const size_t size = block_size(format) > 0 ? block_size(format) : values.size();
  const auto& value_of = code_values_of(format);
  for (size_t first = 0; first < values.size(); first += size) {
    const float scale = block_size(format) > 0 ? decode_kv_scale(format, row.scales[first / size]) : 1;
    for (size_t index = first; index < first + size; ++index) {
      values[index] = value_of[load_code(format, row.codes, index)] * scale * tensor_scale;
    }
  }
}

}  // namespace

std::string_view name_of(KvFormat format) {
  switch (format) {
    case KvFormat::kBFloat16:
      return "bf16";
    case KvFormat::kFp8E4m3:
      return "fp8_e4m3";
    case KvFormat::kFp8E5m2:
      return "fp8_e5m2";
    case KvFormat::kMxfp8:
      return "mxfp8";
    case KvFormat::kNvfp4:
      return "nvfp4";
    case KvFormat::kMxfp4Block16:
      return "fp4_mx_block16";
    case KvFormat::kFloat32:
      return "float32";
  }
  return "unknown";
}

void require_whole_blocks(KvFormat format, int dimension) {
  require(block_size(format) == 0 || dimension % block_size(format) == 0, "kv_cache_dtype ", name_of(format),
          " needs a head dimension that is a multiple of ", block_size(format), ", not ", dimension,
          "; bf16, fp8_e4m3 and fp8_e5m2 have no blocks");
}

void encode_kv_row(KvFormat format, float tensor_scale, std::span<const float> values, KvRow row) {
  if (format == KvFormat::kFloat32) {
    std::memcpy(row.codes, values.data(), values.size_bytes());
  } else if (format == KvFormat::kBFloat16) {
    std::ranges::transform(values, reinterpret_cast<uint16_t*>(row.codes),
                           [](float value) { return BFloat16::encode(value); });
  } else {
    quantize_row(format, tensor_scale, values, row);
  }
}

void decode_kv_row(KvFormat format, float tensor_scale, KvRow row, std::span<float> values) {
  if (format == KvFormat::kFloat32) {
    std::memcpy(values.data(), row.codes, values.size_bytes());
  } else if (format == KvFormat::kBFloat16) {
    std::ranges::transform(std::span(reinterpret_cast<const uint16_t*>(row.codes), values.size()),
                           values.begin(), [](uint16_t code) { return BFloat16::decode(code); });
  } else {
    dequantize_row(format, tensor_scale, row, values);
  }
}

}  // namespace nybble
