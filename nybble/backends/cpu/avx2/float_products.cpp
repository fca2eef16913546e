// FP8, bf16 and float32 weights times float32 activations, and what follows every product.
#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu {
namespace {

constexpr int kTokensInRegisters = 6;  // 12 sums, 2 of weights, an activation and a mask fill all 16

// One column of a tile.
struct Column {
  __m256 first_rows;
  __m256 last_rows;
};

// A reader gives a tile's columns, which must be asked for in order.
struct BFloat16Reader {
  const std::byte* next;

  Column read(int64_t) {
    prefetch_ahead(next);
    const __m256i pairs = load_bytes(next);
    next += kTileRows * sizeof(uint16_t);
    return {_mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)),
            _mm256_castsi256_ps(pairs & _mm256_set1_epi32(~0xFFFF))};
  }
};

struct Fp8Reader {
  const std::byte* next;
  const float* scales = nullptr;

  Column read(int64_t column) {
    if (column % kFp8ScaleColumns == 0) {
      scales = reinterpret_cast<const float*>(next);
      next += kFloatScaleBytes;
    }
    prefetch_ahead(next);
    const __m256i codes = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(next)));
    next += kTileRows;
    // As fp16, subnormals too. The shift leaves a copy of the sign in the exponent's top bit.
    const __m256i halves = _mm256_slli_epi16(codes, 7) & _mm256_set1_epi16(~0x4000);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * _mm256_loadu_ps(scales),
            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * _mm256_loadu_ps(scales + kLanes)};
  }
};

template <class Reader, int kTokens>
void multiply_tokens(const std::byte* tile, int64_t columns, const float* panel, int64_t stride, int tokens,
                     float* products) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens)
      return multiply_tokens<Reader, kTokens - 1>(tile, columns, panel, stride, tokens, products);
  }
  __m256 sums[kTokens][2] = {};
  Reader reader{tile};
  for (int64_t column = 0; column < columns; ++column) {
    const Column weights = reader.read(column);
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) {
      const __m256 activation = splat(panel[token * stride + column]);
      sums[token][0] = _mm256_fmadd_ps(weights.first_rows, activation, sums[token][0]);
      sums[token][1] = _mm256_fmadd_ps(weights.last_rows, activation, sums[token][1]);
    }
  }
#pragma GCC unroll 6
  for (int64_t token = 0; token < kTokens; ++token) {
    _mm256_storeu_ps(products + token * kTileRows, sums[token][0]);
    _mm256_storeu_ps(products + token * kTileRows + kLanes, sums[token][1]);
  }
}

template <class Reader>
void multiply_panel(const std::byte* tile, int64_t columns, const float* panel, int64_t stride, int tokens,
                    float* products) {
  for (int first = 0; first < tokens; first += kTokensInRegisters) {
    multiply_tokens<Reader, kTokensInRegisters>(tile, columns, panel + first * stride, stride, tokens - first,
                                                products + int64_t{first} * kTileRows);
  }
}

constexpr int kFloatRows = 4;
constexpr int kFloatTokens = 3;  // 12 sums, 3 of activations and a weight fill all 16 registers

template <int kTokens>
void add_float_tile(const float* weights, int64_t weight_stride, int64_t columns, const float* panel,
                    int64_t stride, int tokens, float* sums, int64_t sum_stride) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) {
      return add_float_tile<kTokens - 1>(weights, weight_stride, columns, panel, stride, tokens, sums,
                                         sum_stride);
    }
  }
  const int64_t whole = columns / kLanes * kLanes;
  __m256 partial[kTokens][kFloatRows] = {};
  for (int64_t column = 0; column < whole; column += kLanes) {
#pragma GCC unroll 4
    for (int row = 0; row < kFloatRows; ++row) {
      const __m256 weight = _mm256_loadu_ps(weights + row * weight_stride + column);
#pragma GCC unroll 3
      for (int token = 0; token < kTokens; ++token) {
        partial[token][row] =
            _mm256_fmadd_ps(weight, _mm256_loadu_ps(panel + token * stride + column), partial[token][row]);
      }
    }
  }
#pragma GCC unroll 12
  for (int pair = 0; pair < kTokens * kFloatRows; ++pair) {
    const int token = pair / kFloatRows;
    const int row = pair % kFloatRows;
    float sum = sum_lanes(partial[token][row]);
    for (int64_t column = whole; column < columns; ++column) {
      sum = __builtin_fmaf(weights[row * weight_stride + column], panel[token * stride + column], sum);
    }
    sums[token * sum_stride + row] += sum;
  }
}

}  // namespace

void add_float_products(const float* weights, int64_t weight_stride, int rows, int64_t columns,
                        const float* panel, int64_t stride, int tokens, float* sums) {
  for (int row = 0; row < rows; row += kFloatRows) {
    for (int token = 0; token < tokens; token += kFloatTokens) {
      add_float_tile<kFloatTokens>(weights + row * weight_stride, weight_stride, columns,
                                   panel + token * stride, stride, tokens - token,
                                   sums + int64_t{token} * rows + row, rows);
    }
  }
}

void multiply_bfloat16(const std::byte* tile, int64_t columns, const float* panel, int64_t stride, int tokens,
                       float* products) {
  multiply_panel<BFloat16Reader>(tile, columns, panel, stride, tokens, products);
}

void multiply_fp8(const std::byte* tile, int64_t columns, const float* panel, int64_t stride, int tokens,
                  float* products) {
  multiply_panel<Fp8Reader>(tile, columns, panel, stride, tokens, products);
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
