// The GPU's packed codes and scales, checked on the host so that it needs no GPU.
#include "nybble/backends/cuda/weights/code_word.h"

#include <gtest/gtest.h>

namespace nybble::cuda {
namespace {

TEST(CodeWord, EveryPairSurvivesAmongAnyNeighbours) {
  for (int index = 0; index < 4; ++index) {
    for (int pair = 0; pair < 256; ++pair) {
      for (int neighbour = 0; neighbour < 256; neighbour += 17) {
        uint32_t word = 0;
        for (int place = 0; place < 4; ++place) word |= encode_pair(place == index ? pair : neighbour, place);
        const uint32_t values = decode_pair(word, index);
        ASSERT_EQ(BFloat16::decode(values & 0xFFFF) * 0x1p126F, E2M1::decode(pair & 15));
        ASSERT_EQ(BFloat16::decode(values >> 16) * 0x1p126F, E2M1::decode(pair >> 4));
      }
    }
  }
}

TEST(CodeWord, EveryNvfp4ScaleIsExact) {
  for (int scale = 0; scale < 256; ++scale) {
    if (E4M3::is_nan(scale)) continue;
    const float stored = BFloat16::decode((encode_nvfp4_scale(scale) << 4 | kScaleHighBits) & 0xFFFF);
    for (uint8_t code = 0; code < 16; ++code) {
      const uint32_t pair = decode_pair(encode_pair(fold_scale_into_codes(code, scale), 0), 0);
      ASSERT_EQ(BFloat16::decode(pair & 0xFFFF) * stored * kNvfp4Correction,
                E2M1::decode(code) * E4M3::decode(scale));
    }
  }
}

}  // namespace
}  // namespace nybble::cuda
