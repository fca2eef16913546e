// avx2/fp4_products.cpp with a whole tile in each vector. It rounds at the same points, to give the same
// bits.
#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu::avx512 {
namespace {

struct Nvfp4Scales {
  static constexpr int kColumns = 16;

  static __m512 decode(__m128i bytes) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
  }
};

struct Mxfp4Scales {
  static constexpr int kColumns = 32;

  static __m512 decode(__m128i bytes) {
    const __m512i bits = _mm512_slli_epi32(_mm512_cvtepu8_epi32(bytes), 23);
    return _mm512_castsi512_ps(_mm512_max_epi32(bits, _mm512_set1_epi32(1 << 22)));
  }
};

// kTileRows rows by kQuantizedColumns columns. Each vector has 4 columns of each row.
struct Weights {
  __m512i quarters[4];
};

__m128i load_16_bytes(const void* address) { return _mm_loadu_si128(static_cast<const __m128i*>(address)); }

Weights expand(const std::byte* codes) {
  const __m512i table = _mm512_broadcast_i32x4(load_16_bytes(kRaisedWeights));
  const __m512i nibble = _mm512_set1_epi8(15);
  Weights weights;
  for (int64_t group = 0; group < 2; ++group) {
    prefetch_ahead(codes + group * kGroupBytes);
    const __m512i bytes = _mm512_loadu_si512(codes + group * kGroupBytes);
    weights.quarters[2 * group] = _mm512_shuffle_epi8(table, bytes & nibble);
    weights.quarters[2 * group + 1] = _mm512_shuffle_epi8(table, _mm512_srli_epi16(bytes, 4) & nibble);
  }
  return weights;
}

// [kTileRows], before the weights' scales.
__m512 multiply_block(const Weights& weights, const QuantizedBlock& block) {
  __m512i sums = _mm512_set1_epi32(block.correction);
  for (int64_t quarter = 0; quarter < 4; ++quarter) {
    sums = _mm512_dpbusd_epi32(sums, weights.quarters[quarter],
                               _mm512_broadcastd_epi32(_mm_loadu_si32(block.values + 4 * quarter)));
  }
  return _mm512_cvtepi32_ps(sums) * _mm512_set1_ps(block.scale);
}

// Expanded weights stay in registers while the tokens pass.
template <class Scales>
void multiply(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int64_t tokens,
              float* products) {
  __mmask16 started = 0;  // the first block reads zeros, which is quicker than clearing the products
  for (int64_t column = 0; column < columns; column += Scales::kColumns) {
    const __m512 scales = Scales::decode(load_16_bytes(tile));
    prefetch_ahead(tile);
    tile += kTileRows;
    for (int part = 0; part < Scales::kColumns / kQuantizedColumns; ++part) {
      const Weights weights = expand(tile);
      tile += 2 * kGroupBytes;
      for (float* sums = products; sums < products + tokens * kTileRows; sums += kTileRows) {
        _mm512_storeu_ps(sums, _mm512_fmadd_ps(multiply_block(weights, *panel++), scales,
                                               _mm512_maskz_loadu_ps(started, sums)));
      }
      started = 0xFFFF;
    }
  }
}

}  // namespace

void multiply_nvfp4(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int tokens,
                    float* products) {
  multiply<Nvfp4Scales>(tile + kFloatScaleBytes, columns, panel, tokens, products);
  const __m512 global_scales = _mm512_loadu_ps(tile);
  for (float* sums = products; sums < products + int64_t{tokens} * kTileRows; sums += kTileRows)
    _mm512_storeu_ps(sums, _mm512_loadu_ps(sums) * _mm512_set1_ps(kFp8ScaleFactor) * global_scales);
}

void multiply_mxfp4(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int tokens,
                    float* products) {
  multiply<Mxfp4Scales>(tile, columns, panel, tokens, products);
}

}  // namespace nybble::cpu::avx512
