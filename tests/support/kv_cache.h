// A cache's keys or values between their stored bytes and a matrix [pages * kv_heads * kPageTokens,
// dimension].
#pragma once

#include <vector>

#include "nybble/ops/paged_kv.h"
#include "tests/support/host_matrix.h"

namespace nybble::test {

inline constexpr std::span<const KvFormat> kQuantizedKvFormats = std::span(kKvFormats).subspan(1);

// Neither 1 nor a power of two, if the format has tensor scales.
KvScales awkward_scales(KvFormat format);

struct StoredCache {
  KvFormat format = KvFormat::kBFloat16;
  int dimension = 0;
  std::vector<uint8_t> bytes = {};

  // A row that starts with NaN stands for an unwritten slot, and gets bytes that are NaN wherever they can
  // be.
  static StoredCache encode(HostMatrix rows, KvFormat format, float scale = 1);
  [[nodiscard]] HostMatrix decode(float scale = 1);

  KvRow row(int64_t index);
  void fill_row(int64_t index, uint8_t byte);
  [[nodiscard]] int64_t code_bytes() const { return dimension * code_bits(format) / 8; }
  [[nodiscard]] int64_t scale_bytes() const {
    return block_size(format) > 0 ? dimension / block_size(format) : 0;
  }
};

}  // namespace nybble::test
