#include "nybble/formats/weight_matrix.h"

#include <gmock/gmock.h>

#include <cmath>

#include "nybble/core/error.h"

namespace nybble::test {
namespace {

using enum WeightFormat;
using testing::ContainsRegex;
using testing::ThrowsMessage;

TEST(WeightMatrix, NanBlockScalesAreRefusedByName) {
  for (const auto& [format, nan] : {std::pair{kNvfp4, 0x7F}, {kNvfp4, 0xFF}, {kMxfp4, 0xFF}}) {
    OwnedWeightMatrix owned("experts.3.down_proj", format, 4, 64);
    owned.scales.back() = nan;
    EXPECT_THAT([&] { check_scales(owned.matrix); },
                ThrowsMessage<Error>(ContainsRegex("experts.3.down_proj.*NaN.*row 3")));
  }
}

TEST(WeightMatrix, AGlobalScaleThatIsNotFiniteIsRefusedByName) {
  for (const float scale : {NAN, INFINITY}) {
    OwnedWeightMatrix owned("q_proj", kNvfp4, 4, 64);
    owned.matrix.global_scale = scale;
    EXPECT_THAT([&] { check_scales(owned.matrix); },
                ThrowsMessage<Error>(ContainsRegex("global scale of q_proj")));
  }
}

TEST(WeightMatrix, BlocksOfZerosDoNotLowerTheExponentRange) {
  OwnedWeightMatrix owned("w", kMxfp4, 1, 96);
  std::ranges::copy(std::array{0, 110, 127}, owned.scales.begin());
  owned.values[0] = std::byte{0x88};  // two negative zeros
  owned.values[31] = owned.values[32] = std::byte{0x10};
  const ExponentRange range = check_scales(owned.matrix);
  EXPECT_EQ(range.least, 110);
  EXPECT_EQ(range.greatest, 127);
}

TEST(WeightMatrix, GeneratedWeightsHaveAboutTheDeviationAskedFor) {
  for (const WeightFormat format : {kNvfp4, kMxfp4, kBFloat16}) {
    const OwnedWeightMatrix owned = materialize(WeightMatrix::generated("w", format, 1, 8192, {1, 0.02F}));
    std::vector<float> values(8192);
    decode_row(owned.matrix, 0, values);
    double squares = 0;
    for (const float value : values) squares += value * value;
    // MXFP4's scales are powers of two.
    EXPECT_NEAR(std::sqrt(squares / 8192), 0.02, format == kMxfp4 ? 0.012 : 0.001) << name_of(format);
  }
}

}  // namespace
}  // namespace nybble::test
