// The GPU's packed codes and scales, checked on the host so that it needs no GPU.
#include "nybble/backends/cuda/weights/code_word.h"

#include <gtest/gtest.h>

#include <cmath>

#include "nybble/backends/cuda/weights/lookup_word.h"

namespace nybble::cuda {
namespace {

// Calls check(word, index, pair) for every pair in every place of a word, among many neighbours.
template <class Check>
void for_every_pair(uint32_t (*encode)(uint8_t, int), Check check) {
  for (int index = 0; index < 4; ++index) {
    for (int pair = 0; pair < 256; ++pair) {
      for (int neighbour = 0; neighbour < 256 && !testing::Test::HasFailure(); neighbour += 17) {
        uint32_t word = 0;
        for (int place = 0; place < 4; ++place) word |= encode(place == index ? pair : neighbour, place);
        check(word, index, pair);
      }
    }
  }
}

template <class Format>
void expect_pair(uint32_t values, float correction, int pair) {
  EXPECT_EQ(Format::decode(values & 0xFFFF) * correction, E2M1::decode(pair & 15));
  EXPECT_EQ(Format::decode(values >> 16) * correction, E2M1::decode(pair >> 4));
}

TEST(CodeWord, EveryPairSurvivesAmongAnyNeighbours) {
  for_every_pair(encode_pair, [](uint32_t word, int index, int pair) {
    expect_pair<BFloat16>(decode_pair(word, index), 0x1p126F, pair);
    expect_pair<Float16>(decode_fp16_pair(word, index), 0x1p14F, pair);
  });
}

TEST(LookupWord, EveryPairSurvivesAsBFloat16) {
  for_every_pair(encode_lookup_pair, [](uint32_t word, int index, int pair) {
    expect_pair<BFloat16>(decode_lookup_pair(word, index), 0x1p126F, pair);
  });
}

TEST(LookupWord, EveryPairIsExactAsE5M2AtEveryScaleOfTheSpan) {
  for (int below = 0; below <= kWidestFp8Span; ++below) {
    const float scale = std::ldexp(1.0F, kFp8GreatestExponent - below);
    for_every_pair(encode_lookup_pair, [&](uint32_t word, int index, int pair) {
      const Fp8Codes codes = decode_lookup_word(word, kWidestFp8Span - below);
      EXPECT_EQ(E5M2::decode(codes.first >> 8 * index & 0xFF), E2M1::decode(pair & 15) * scale);
      EXPECT_EQ(E5M2::decode(codes.second >> 8 * index & 0xFF), E2M1::decode(pair >> 4) * scale);
    });
  }
}

TEST(LookupWord, AZeroBlockMayHaveAnyScale) {
  for (uint32_t exponent = 0; exponent <= 200; ++exponent) {
    const Fp8Codes codes = decode_lookup_word(encode_lookup_pair(0x88, 1), exponent + kWidestFp8Span - 200);
    EXPECT_EQ((codes.first | codes.second) & 0x7F7F7F7F, 0U);
  }
}

TEST(CodeWord, EveryNvfp4ScaleIsExact) {
  for (int scale = 0; scale < 256; ++scale) {
    if (E4M3::is_nan(scale)) continue;
    const float stored = BFloat16::decode((encode_nvfp4_scale(scale) << 4 | kScaleHighBits) & 0xFFFF);
    if ((scale & 0x7F) != 0) {
      EXPECT_EQ(Float16::decode(encode_nvfp4_scale(scale) << 7), E4M3::decode(scale & 0x7F) * 0x1p7F);
    }
    for (uint8_t code = 0; code < 16; ++code) {
      const uint32_t pair = decode_pair(encode_pair(fold_scale_into_codes(code, scale), 0), 0);
      ASSERT_EQ(BFloat16::decode(pair & 0xFFFF) * stored * kNvfp4Correction,
                E2M1::decode(code) * E4M3::decode(scale));
    }
  }
}

}  // namespace
}  // namespace nybble::cuda
