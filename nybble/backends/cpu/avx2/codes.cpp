// Converts rows between float32 and narrower codes.
#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu {
namespace {

using Words [[gnu::vector_size(32)]] = int32_t;

constexpr int32_t kMagnitudeBits = 0x7FFFFFFF;
constexpr int32_t kInfinityBits = 0x7F800000;

Words bits_of(__m256 values) { return __builtin_bit_cast(Words, values); }
__m256 floats_of(Words bits) { return __builtin_bit_cast(__m256, bits); }
__m256i as_integers(Words words) { return __builtin_bit_cast(__m256i, words); }

// FiniteCodes::encode of formats/minifloat.h, on eight values. NaN gets kNanCode, without a sign.
template <int kExponentBits, int kMantissaBits, int kLargestCode, int kNanCode>
Words encode(__m256 values) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr int kDroppedBits = 23 - kMantissaBits;
  constexpr int kLargestBits = (kLargestCode + ((127 - kBias) << kMantissaBits)) << kDroppedBits;
  const Words magnitudes = bits_of(values) & kMagnitudeBits;
  const Words clipped = magnitudes < kLargestBits ? magnitudes : kLargestBits;
  // Adding a float whose last place is the format's step in this binade makes the adder do the rounding.
  const Words exponents = clipped >> 23;
  const Words binades = exponents > 128 - kBias ? exponents : 128 - kBias;
  const Words anchors = (binades + kDroppedBits) << 23;
  const Words steps = bits_of(floats_of(clipped) + floats_of(anchors)) - anchors;
  const Words signs = bits_of(values) >> 31 & 1 << (kExponentBits + kMantissaBits);
  const Words codes = signs | (steps + ((binades - (128 - kBias)) << kMantissaBits));
  return magnitudes > kInfinityBits ? kNanCode : codes;
}

// Sixteen codes, a byte each, in order.
__m128i narrow_to_bytes(Words first, Words second) {
  const __m256i halves = _mm256_permute4x64_epi64(
      _mm256_packus_epi32(as_integers(first), as_integers(second)), _MM_SHUFFLE(3, 1, 2, 0));
  return _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

// Calls store(first, the codes of the sixteen values from `first` on) over all the blocks.
template <Words (*kEncode)(__m256), class Store>
void encode_blocks(const float* values, const float* multipliers, int size, int64_t blocks, Store store) {
  for (int64_t block = 0; block < blocks; ++block) {
    const __m256 multiplier = splat(multipliers[block]);
    for (int64_t first = block * size; first < (block + 1) * size; first += 2 * kLanes) {
      store(first, narrow_to_bytes(kEncode(_mm256_loadu_ps(values + first) * multiplier),
                                   kEncode(_mm256_loadu_ps(values + first + kLanes) * multiplier)));
    }
  }
}

}  // namespace

// The compiler vectorises the two bf16 loops.

void decode_bfloat16(const uint16_t* __restrict codes, int64_t count, float* __restrict values) {
  for (int64_t index = 0; index < count; ++index) {
    values[index] = __builtin_bit_cast(float, uint32_t{codes[index]} << 16);
  }
}

void encode_bfloat16(const float* __restrict values, int64_t count, uint16_t* __restrict codes) {
  for (int64_t index = 0; index < count; ++index) {
    const auto bits = __builtin_bit_cast(uint32_t, values[index]);
    const bool is_nan = static_cast<int32_t>(bits & kMagnitudeBits) > kInfinityBits;
    codes[index] = static_cast<uint16_t>(is_nan ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
}

void decode_float16(const uint16_t* codes, int64_t count, float* values) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + index));
    _mm256_storeu_ps(values + index, _mm256_cvtph_ps(halves));
  }
  for (; index < count; ++index) values[index] = _cvtsh_ss(codes[index]);
}

void encode_float16(const float* values, int64_t count, uint16_t* codes) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(codes + index),
                     _mm256_cvtps_ph(_mm256_loadu_ps(values + index), _MM_FROUND_TO_NEAREST_INT));
  }
  for (; index < count; ++index) codes[index] = _cvtss_sh(values[index], _MM_FROUND_TO_NEAREST_INT);
}

// As integers, the bits of NaN rank above those of every number.
void find_largest_magnitudes(const float* values, int size, int64_t blocks, float* magnitudes) {
  for (int64_t block = 0; block < blocks; ++block) {
    __m256i largest = _mm256_setzero_si256();
    for (int first = 0; first < size; first += kLanes, values += kLanes) {
      largest = _mm256_max_epi32(largest, load_bytes(values) & _mm256_set1_epi32(kMagnitudeBits));
    }
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
    half = _mm_max_epi32(half, _mm_srli_si128(half, 8));
    magnitudes[block] = _mm_castsi128_ps(_mm_max_epi32(half, _mm_srli_si128(half, 4)))[0];
  }
}

void encode_e2m1(const float* values, const float* multipliers, int size, int64_t blocks, uint8_t* codes) {
  encode_blocks<encode<2, 1, 7, 7>>(values, multipliers, size, blocks, [codes](int64_t first, __m128i bytes) {
    const __m128i pairs = _mm_maddubs_epi16(bytes, _mm_set1_epi16(0x1001));  // even + 16 · odd
    _mm_storel_epi64(reinterpret_cast<__m128i*>(codes + first / 2), _mm_packus_epi16(pairs, pairs));
  });
}

void encode_e4m3(const float* values, const float* multipliers, int size, int64_t blocks, uint8_t* codes) {
  encode_blocks<encode<4, 3, 0x7E, 0x7F>>(
      values, multipliers, size, blocks, [codes](int64_t first, __m128i bytes) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(codes + first), bytes);
      });
}

}  // namespace nybble::cpu
