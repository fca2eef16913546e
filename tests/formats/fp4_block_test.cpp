#include "nybble/formats/fp4_block.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <span>

#include "tests/formats/oracle.h"

namespace nybble::test {
namespace {

using Values = std::array<float, Mxfp4Block::kSize>;
using Codes = std::array<uint8_t, Mxfp4Block::kSize / 2>;

// Heavy tails, so that blocks differ in which scale suits them.
Values random_block(std::mt19937& generator) {
  std::student_t_distribution<float> distribution(4);
  Values values;
  for (float& value : values) value = distribution(generator);
  return values;
}

double squared_error(std::span<const float> values, double scale) {
  double error = 0;
  for (const float value : values)
    error += std::pow(kE2M1.value(kE2M1.nearest(value / scale)) * scale - value, 2);
  return error;
}

TEST(Fp4Block, EveryCodeAndTieRoundsAsE2M1DoesWithTheEvenElementLow) {
  for (const float value : kE2M1.edge_values()) {
    const Values values = {4 * value, 4, 4, 4 * value};
    const int code = kE2M1.nearest(value);
    const Codes expected = {static_cast<uint8_t>(0x20 | code), static_cast<uint8_t>(code << 4 | 2)};
    Codes codes{};
    Nvfp4Block::quantize(values.data(), 0x50, 0.5F, codes.data());  // 8 × 0.5
    EXPECT_EQ(codes, expected) << value;
    Mxfp4Block::quantize(values.data(), 129, codes.data());
    EXPECT_EQ(codes, expected) << value;
  }
}

TEST(Fp4Block, EveryCodeDequantisesUnderEveryScale) {
  const Codes codes = {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE,
                       0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE};
  Values values;
  for (int scale = 0; scale < 255; ++scale) {
    Nvfp4Block::dequantize(codes.data(), scale, 3e-5F, values.data());
    for (int index = 0; scale != 0x7F && index < 16; ++index) {
      ASSERT_EQ(values[index], static_cast<float>(kE2M1.value(index) * kE4M3.value(scale) * 3e-5F)) << scale;
    }
    Mxfp4Block::dequantize(codes.data(), scale, values.data());
    for (int index = 0; index < 32; ++index) {
      ASSERT_EQ(values[index], std::ldexp(static_cast<float>(kE2M1.value(index % 16)), scale - 127)) << scale;
    }
  }
}

TEST(Fp4Block, Nvfp4FollowsTheUsualRuleAndItsSearchNeverDoesWorse) {
  constexpr float kGlobalScale = 0x1p-6F;
  EXPECT_EQ(Nvfp4Block::global_scale(6 * 448 * kGlobalScale), kGlobalScale);
  std::mt19937 generator(1);
  double usual_total = 0;
  double searched_total = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Values values = random_block(generator);
    const auto block = std::span(values).first(16);
    const double largest = std::abs(std::ranges::max(block, {}, [](float value) { return std::abs(value); }));
    const int usual = kE4M3.nearest(largest / (6 * kGlobalScale));
    ASSERT_EQ(Nvfp4Block::nearest_scale(block.data(), kGlobalScale), usual);
    const double usual_error = squared_error(block, kE4M3.value(usual) * kGlobalScale);
    const double error = squared_error(
        block, kE4M3.value(Nvfp4Block::least_error_scale(block.data(), kGlobalScale)) * kGlobalScale);
    ASSERT_LE(error, usual_error * (1 + 1e-5));
    usual_total += usual_error;
    searched_total += error;
  }
  EXPECT_LT(searched_total, 0.85 * usual_total);
}

TEST(Fp4Block, NoMxfp4ScaleHasLessErrorThanTheChosenOne) {
  std::mt19937 generator(2);
  for (int trial = 0; trial < 300; ++trial) {
    const Values values = random_block(generator);
    const double chosen =
        squared_error(values, std::ldexp(1, Mxfp4Block::least_error_scale(values.data()) - 127));
    for (int exponent = -6; exponent <= 6; ++exponent) {
      ASSERT_LE(chosen, squared_error(values, std::ldexp(1, exponent)) * (1 + 1e-5));
    }
  }
}

TEST(Fp4Block, AZeroScaleGivesZeroCodes) {
  const Values values = {0, 1e-30F};
  Codes codes{};
  Nvfp4Block::quantize(values.data(), Nvfp4Block::nearest_scale(values.data(), 1), 1, codes.data());
  EXPECT_EQ(codes, Codes{});
}

}  // namespace
}  // namespace nybble::test
