#include "nybble/formats/latent_rows.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

namespace nybble::test {
namespace {

constexpr LatentRow kRow{KvFormat::kFp8E4m3, 512, 64};
constexpr IndexRow kKey{KvFormat::kFp8E4m3, 128};

template <class Stored>
std::vector<float> rounded(const Stored& stored, std::vector<float> values) {
  std::vector<uint8_t> bytes(stored.bytes());
  stored.encode(values, bytes.data());
  stored.decode(bytes.data(), values);
  return values;
}

TEST(LatentRows, AreThePublishedSizesInWhole16Bytes) {
  EXPECT_EQ(kRow.bytes(), 592);
  EXPECT_EQ(kKey.bytes(), 80);
  EXPECT_EQ((LatentRow{KvFormat::kBFloat16, 512, 64}.bytes()), 1024);
  EXPECT_EQ((IndexRow{KvFormat::kBFloat16, 128}.bytes()), 256);
}

TEST(LatentRows, EachBlockOfARowHasTheLeastScaleThatDoesNotClip) {
  std::vector<float> values(512);
  values[0] = 448;   // a scale of 1, whose least step is 2^-9
  values[64] = 449;  // of 2
  values[1] = values[65] = 0x1p-9F;
  values[128] = 0x1p-31F;  // of 2^-22, since a block's magnitude counts as at least 1e-4
  values[192] = 0x1p-32F;
  values[447] = values[448] = 1.03125F;  // only the rotated part keeps bf16's precision
  const std::vector<float> found = rounded(kRow, values);
  EXPECT_THAT(
      (std::array{found[0], found[64], found[1], found[65], found[128], found[192], found[447], found[448]}),
      testing::ElementsAre(448, 448, 0x1p-9F, 0, 0x1p-31F, 0, 1, 1.03125F));
}

TEST(LatentRows, EachBlockOfAnIndexKeyHasTheLeastScaleThatDoesNotClip) {
  std::vector<float> values(128);
  values[0] = 6;
  values[32] = -6.5F;
  values[1] = values[33] = 0.5F;
  const std::vector<float> found = rounded(kKey, values);
  EXPECT_THAT((std::array{found[0], found[1], found[32], found[33], found[127]}),
              testing::ElementsAre(6, 0.5F, -6, 0, 0));
}

TEST(LatentRows, AValueThatIsNotFiniteMakesTheWholeRowNan) {
  for (const float bad : {std::numeric_limits<float>::infinity(), std::nanf("")}) {
    std::vector<float> values(512, 1);
    values[100] = bad;
    EXPECT_THAT(rounded(kRow, values), testing::Each(testing::IsNan()));
    values.resize(128);
    EXPECT_THAT(rounded(kKey, values), testing::Each(testing::IsNan()));
  }
}

}  // namespace
}  // namespace nybble::test
