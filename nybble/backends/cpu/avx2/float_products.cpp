// bf16 weights times float32 activations, and what follows every product.
#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu {
namespace {

constexpr int kTokensInRegisters = 6;  // 12 sums, 2 of weights, an activation and a mask fill all 16
constexpr int64_t kColumnBytes = kTileRows * sizeof(uint16_t);

template <int kTokens>
void multiply_tokens(const std::byte* tile, int64_t columns, const float* panel, int64_t stride, int tokens,
                     float* products) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_tokens<kTokens - 1>(tile, columns, panel, stride, tokens, products);
  }
  __m256 sums[kTokens][2] = {};
  for (int64_t column = 0; column < columns; ++column, tile += kColumnBytes) {
    prefetch_ahead(tile);
    const __m256i pairs = load_bytes(tile);
    const __m256 first = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    const __m256 second = _mm256_castsi256_ps(pairs & _mm256_set1_epi32(~0xFFFF));
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) {
      const __m256 activation = splat(panel[token * stride + column]);
      sums[token][0] = _mm256_fmadd_ps(first, activation, sums[token][0]);
      sums[token][1] = _mm256_fmadd_ps(second, activation, sums[token][1]);
    }
  }
#pragma GCC unroll 6
  for (int64_t token = 0; token < kTokens; ++token) {
    _mm256_storeu_ps(products + token * kTileRows, sums[token][0]);
    _mm256_storeu_ps(products + token * kTileRows + kLanes, sums[token][1]);
  }
}

}  // namespace

void multiply_bfloat16(const std::byte* tile, int64_t columns, const float* panel, int64_t stride, int tokens,
                       float* products) {
  for (int first = 0; first < tokens; first += kTokensInRegisters) {
    multiply_tokens<kTokensInRegisters>(tile, columns, panel + first * stride, stride, tokens - first,
                                        products + int64_t{first} * kTileRows);
  }
}

void unpack_bfloat16_row(const std::byte* tile, int lane, float factor, float* output, int64_t count) {
  const auto* codes =
      reinterpret_cast<const uint16_t*>(tile) + lane % kHalfTileRows * 2 + lane / kHalfTileRows;
  for (int64_t column = 0; column < count; ++column) {
    output[column] = factor * __builtin_bit_cast(float, uint32_t{codes[column * kTileRows]} << 16);
  }
}

void add_bias(float* products, int tokens, const float* bias) {
  for (int64_t first = 0; first < int64_t{tokens} * kTileRows; first += kLanes) {
    _mm256_storeu_ps(products + first,
                     _mm256_loadu_ps(products + first) + _mm256_loadu_ps(bias + first % kTileRows));
  }
}

void activate(float* products, int tokens, float sharpness, float limit, float up_offset) {
  for (int token = 0; token < tokens; ++token, products += kTileRows) {
    // With the limit first, min and max keep NaN.
    const __m256 gate = _mm256_min_ps(splat(limit), _mm256_loadu_ps(products));
    const __m256 up =
        _mm256_max_ps(splat(-limit), _mm256_min_ps(splat(limit), _mm256_loadu_ps(products + kHalfTileRows)));
    _mm256_storeu_ps(products,
                     gate / (splat(1) + exponential(splat(-sharpness) * gate)) * (up + splat(up_offset)));
  }
}

}  // namespace nybble::cpu
