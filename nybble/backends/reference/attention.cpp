// The operations on the KV cache: RoPE writes it, and attention reads it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "nybble/backends/reference/operations.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/minifloat.h"

namespace nybble::reference {
namespace {

using Head = std::vector<double>;

void read_cache(const void* cache, DType dtype, int64_t offset, Head& head) {
  for (double& value : head) {
    value = dtype == DType::kFloat32 ? static_cast<const float*>(cache)[offset]
                                     : BFloat16::decode(static_cast<const uint16_t*>(cache)[offset]);
    ++offset;
  }
}

void write_cache(void* cache, DType dtype, int64_t offset, const Head& head) {
  for (const double value : head) {
    if (dtype == DType::kFloat32) {
      static_cast<float*>(cache)[offset++] = static_cast<float>(value);
    } else {
      static_cast<uint16_t*>(cache)[offset++] = BFloat16::encode(static_cast<float>(value));
    }
  }
}

Head rotate(const RopeOp& op, const float* values, const float* norm, const float* frequencies,
            int position) {
  Head head(values, values + op.heads.dimension);
  if (norm != nullptr) rms_normalize(head, norm, op.norm_epsilon);
  const int half = op.heads.dimension / 2;
  for (int index = 0; index < half; ++index) {
    const double angle = static_cast<float>(position) * frequencies[index];
    const double first = op.magnitude * head[index];
    const double second = op.magnitude * head[half + index];
    head[index] = first * std::cos(angle) - second * std::sin(angle);
    head[half + index] = second * std::cos(angle) + first * std::sin(angle);
  }
  return head;
}

void rope_token(const RopeOp& op, const RopeOp::Arguments& arguments, int64_t token) {
  const HeadShape& heads = op.heads;
  const KvCacheView& cache = arguments.cache;
  const int position = arguments.batch.positions[token];
  auto* query = arguments.qkv.row<float>(token);
  const float* key = query + heads.query_width();
  for (int head = 0; head < heads.query_heads; ++head, query += heads.dimension) {
    std::ranges::copy(rotate(op, query, arguments.query_norm, arguments.frequencies, position), query);
  }
  for (int head = 0; head < heads.kv_heads; ++head, key += heads.dimension) {
    const float* value = key + heads.kv_width();
    const int64_t offset =
        arguments.batch.cache_offset(heads, arguments.batch.token_sequences[token], position, head);
    write_cache(cache.keys, cache.dtype, offset,
                rotate(op, key, arguments.key_norm, arguments.frequencies, position));
    write_cache(cache.values, cache.dtype, offset, Head(value, value + heads.dimension));
  }
}

void attend(const AttentionOp& op, const AttentionOp::Arguments& arguments, int64_t token, int head) {
  const RaggedBatch& batch = arguments.batch;
  const KvCacheView& cache = arguments.cache;
  const int64_t column = int64_t{head} * op.heads.dimension;
  const float* query = arguments.queries.row<float>(token) + column;
  Head cached(op.heads.dimension);

  std::vector<int64_t> offsets;
  std::vector<double> scores;
  for (int key = op.first_visible_key(batch.positions[token]); key <= batch.positions[token]; ++key) {
    offsets.push_back(
        batch.cache_offset(op.heads, batch.token_sequences[token], key, head / op.heads.group()));
    read_cache(cache.keys, cache.dtype, offsets.back(), cached);
    scores.push_back(op.scale * std::transform_reduce(cached.begin(), cached.end(), query, 0.0));
  }

  const double sink =
      arguments.sinks != nullptr ? arguments.sinks[head] : -std::numeric_limits<double>::infinity();
  const double largest = std::max(std::ranges::max(scores), sink);
  double total = std::exp(sink - largest);
  Head sum(op.heads.dimension);
  for (size_t key = 0; key < scores.size(); ++key) {
    const double mass = std::exp(scores[key] - largest);
    total += mass;
    read_cache(cache.values, cache.dtype, offsets[key], cached);
    for (size_t index = 0; index < sum.size(); ++index) sum[index] += mass * cached[index];
  }
  for (double& value : sum) value /= total;
  std::ranges::copy(sum, arguments.output.row<float>(token) + column);
}

}  // namespace

void run(const RopeOp& op, const RopeOp::Arguments& arguments) {
  parallel_for(arguments.tokens(), 1, [&](int64_t token, int64_t) { rope_token(op, arguments, token); });
}

void run(const AttentionOp& op, const AttentionOp::Arguments& arguments) {
  const int heads = op.heads.query_heads;
  parallel_for(arguments.tokens() * heads, 1, [&](int64_t index, int64_t) {
    attend(op, arguments, index / heads, static_cast<int>(index % heads));
  });
}

}  // namespace nybble::reference
