// FP4 weights times int8 activations. The 16 products of a block are summed exactly in integers, and scaled
// once in float32.
#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu {
namespace {

struct Nvfp4Scales {
  static constexpr int kColumns = 16;

  // E4M3's bits, moved into an fp16, give its value over kFp8ScaleFactor: subnormals too, and at full speed.
  static __m256 decode(__m128i bytes) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7);
    return _mm256_cvtph_ps(
        _mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));  // drops the sign's second copy
  }
};

struct Mxfp4Scales {
  static constexpr int kColumns = 32;

  static __m256 decode(__m128i bytes) {
    const __m256i bits = _mm256_slli_epi32(_mm256_cvtepu8_epi32(bytes), 23);
    return _mm256_castsi256_ps(_mm256_max_epi32(bits, _mm256_set1_epi32(1 << 22)));  // byte 0 is a subnormal
  }
};

// 8 rows by kQuantizedColumns columns. Each vector has 4 columns of each row, in QuantizedBlock's order.
struct Weights {
  __m256i quarters[4];
};

Weights expand(const std::byte* codes) {
  const __m256i table =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(kRaisedWeights)));
  const __m256i nibble = _mm256_set1_epi8(15);
  Weights weights;
  for (int64_t group = 0; group < 2; ++group) {
    const __m256i bytes = load_bytes(codes + group * kGroupBytes);
    weights.quarters[2 * group] = _mm256_shuffle_epi8(table, bytes & nibble);
    weights.quarters[2 * group + 1] = _mm256_shuffle_epi8(table, _mm256_srli_epi16(bytes, 4) & nibble);
  }
  return weights;
}

__m256i broadcast_word(const void* address) { return _mm256_broadcastd_epi32(_mm_loadu_si32(address)); }

// sums [kTileRows] += scales · (weights · block), for both halves of a tile.
inline void accumulate(const Weights (&weights)[2], const __m256 (&scales)[2], const QuantizedBlock& block,
                       __m256* sums) {
  __m256i pairs[2] = {};
  for (int64_t quarter = 0; quarter < 4; ++quarter) {
    const __m256i activations = broadcast_word(block.values + 4 * quarter);
    for (int half = 0; half < 2; ++half) {
      pairs[half] =
          _mm256_add_epi16(pairs[half], _mm256_maddubs_epi16(weights[half].quarters[quarter], activations));
    }
  }
  for (int half = 0; half < 2; ++half) {
    const __m256 products = _mm256_cvtepi32_ps(_mm256_add_epi32(
        _mm256_madd_epi16(pairs[half], _mm256_set1_epi16(1)), broadcast_word(&block.correction)));
    // The weights' scale comes last: times the block's, an extreme one could overflow where the product is 0.
    sums[half] = _mm256_fmadd_ps(products * splat(block.scale), scales[half], sums[half]);
  }
}

// Expanded weights stay in registers while the tokens pass. With kOneToken, so do the sums.
template <class Scales, bool kOneToken>
void multiply_tokens(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int64_t tokens,
                     float* products) {
  if (kOneToken) tokens = 1;
  __m256 sums[kOneToken ? 2 : 2 * kPanelTokens];
  for (int64_t index = 0; index < 2 * tokens; ++index) sums[index] = _mm256_setzero_ps();
  for (int64_t column = 0; column < columns; column += Scales::kColumns) {
    const __m256 scales[2] = {Scales::decode(_mm_loadu_si64(tile)),
                              Scales::decode(_mm_loadu_si64(tile + kHalfTileRows))};
    prefetch_ahead(tile);
    tile += kTileRows;
    for (int part = 0; part < Scales::kColumns / kQuantizedColumns; ++part) {
      const Weights weights[2] = {expand(tile), expand(tile + kGroupBytes / 2)};
      prefetch_ahead(tile + kGroupBytes / 2);
      prefetch_ahead(tile + 3 * kGroupBytes / 2);
      tile += 2 * kGroupBytes;
      for (int64_t token = 0; token < tokens; ++token)
        accumulate(weights, scales, *panel++, sums + 2 * token);
    }
  }
  for (int64_t index = 0; index < 2 * tokens; ++index)
    _mm256_storeu_ps(products + index * kLanes, sums[index]);
}

template <class Scales>
void multiply(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int tokens,
              float* products) {
  (tokens == 1 ? multiply_tokens<Scales, true> : multiply_tokens<Scales, false>)(tile, columns, panel, tokens,
                                                                                 products);
}

// In every lane. Comparing bits ranks NaN highest, so it reaches the scale and then the products.
__m256 largest_magnitude(__m256 first, __m256 second) {
  const __m256i mask = _mm256_set1_epi32(0x7FFFFFFF);
  __m256i bits = _mm256_max_epi32(_mm256_castps_si256(first) & mask, _mm256_castps_si256(second) & mask);
  bits = _mm256_max_epi32(bits, _mm256_permute2x128_si256(bits, bits, 1));
  bits = _mm256_max_epi32(bits, _mm256_shuffle_epi32(bits, _MM_SHUFFLE(1, 0, 3, 2)));
  return _mm256_castsi256_ps(_mm256_max_epi32(bits, _mm256_shuffle_epi32(bits, _MM_SHUFFLE(2, 3, 0, 1))));
}

void quantize_block(const float* values, QuantizedBlock& block) {
  const __m256 first = _mm256_loadu_ps(values);
  const __m256 second = _mm256_loadu_ps(values + kLanes);
  // A block of zeros divides 0 by 0, but whatever codes that gives are multiplied by a scale of 0.
  const __m256 scale = largest_magnitude(first, second) / splat(127);
  const __m256i words =
      _mm256_packs_epi32(_mm256_cvtps_epi32(first / scale), _mm256_cvtps_epi32(second / scale));
  // Packing leaves columns in the order 0-3, 8-11, 4-7, 12-15.
  const __m128i bytes =
      _mm_shuffle_epi8(_mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)),
                       _mm_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(block.values), bytes);
  block.scale = 0.5F * scale[0];  // weights are doubled

  __m128i excess = _mm_maddubs_epi16(_mm_set1_epi8(kWeightOffset), bytes);
  excess = _mm_add_epi16(excess, _mm_srli_si128(excess, 8));
  excess = _mm_add_epi16(excess, _mm_srli_si128(excess, 4));
  block.correction = _mm_cvtsi128_si32(_mm_madd_epi16(excess, _mm_set1_epi16(-1)));
}

}  // namespace

void quantize_activations(const float* values, int64_t columns, QuantizedBlock* blocks, int64_t stride) {
  for (int64_t block = 0; block < columns / kQuantizedColumns; ++block) {
    quantize_block(values + block * kQuantizedColumns, blocks[block * stride]);
  }
}

void multiply_nvfp4(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int tokens,
                    float* products) {
  multiply<Nvfp4Scales>(tile + kFloatScaleBytes, columns, panel, tokens, products);
  const auto* global_scales = reinterpret_cast<const float*>(tile);
  for (int64_t first = 0; first < int64_t{tokens} * kTileRows; first += kLanes) {
    const __m256 sums = _mm256_loadu_ps(products + first) * splat(kFp8ScaleFactor);
    _mm256_storeu_ps(products + first, sums * _mm256_loadu_ps(global_scales + first % kTileRows));
  }
}

void multiply_mxfp4(const std::byte* tile, int64_t columns, const QuantizedBlock* panel, int tokens,
                    float* products) {
  multiply<Mxfp4Scales>(tile, columns, panel, tokens, products);
}

}  // namespace nybble::cpu
