#include "tests/support/kv_cache.h"

#include <algorithm>
#include <cmath>

namespace nybble::test {

KvScales awkward_scales(KvFormat format) {
  return has_tensor_scale(format) ? KvScales{0.021F, 1.7F} : KvScales{};
}

StoredCache StoredCache::encode(HostMatrix rows, KvFormat format, float scale) {
  StoredCache cache{format, static_cast<int>(rows.columns)};
  cache.bytes.assign(rows.rows * (cache.code_bytes() + cache.scale_bytes()), 0xFF);
  for (int64_t index = 0; index < rows.rows; ++index) {
    if (!std::isnan(rows.at(index, 0))) encode_kv_row(format, scale, rows.row(index), cache.row(index));
  }
  return cache;
}

HostMatrix StoredCache::decode(float scale) {
  HostMatrix rows(std::ssize(bytes) / (code_bytes() + scale_bytes()), dimension);
  for (int64_t index = 0; index < rows.rows; ++index)
    decode_kv_row(format, scale, row(index), rows.row(index));
  return rows;
}

// Worked out without KvLayout, so as to test it.
KvRow StoredCache::row(int64_t index) {
  const int64_t slot = index % kPageTokens;
  uint8_t* page = bytes.data() + (index - slot) * (code_bytes() + scale_bytes());
  return {page + slot * code_bytes(), page + kPageTokens * code_bytes() + slot * scale_bytes()};
}

void StoredCache::fill_row(int64_t index, uint8_t byte) {
  std::fill_n(row(index).codes, code_bytes(), byte);
  std::fill_n(row(index).scales, scale_bytes(), byte);
}

}  // namespace nybble::test
