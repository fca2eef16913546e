#include "nybble/formats/minifloat.h"

#include <gtest/gtest.h>

#include <cfloat>

#include "nybble/formats/fp8_activations.h"
#include "tests/formats/oracle.h"

namespace nybble::test {
namespace {

template <class Codec>
void expect_every_finite_code(const FloatDefinition& definition) {
  for (int magnitude = 0; magnitude <= definition.largest_code; ++magnitude) {
    for (const int code : {magnitude, magnitude + definition.sign_bit()}) {
      ASSERT_EQ(Codec::decode(code), definition.value(code)) << "code " << code;
      ASSERT_EQ(std::signbit(Codec::decode(code)), code != magnitude) << "code " << code;
    }
  }
}

template <class Codec>
void expect_rounding_to_nearest_even(const FloatDefinition& definition) {
  std::vector<float> values = definition.edge_values();
  values.insert(values.end(), {FLT_MIN, -FLT_MIN, 1e6F, -1e6F, FLT_MAX, -FLT_MAX, INFINITY, -INFINITY});
  for (const float value : values) ASSERT_EQ(Codec::encode(value), definition.nearest(value)) << value;
}

TEST(Minifloat, EveryFiniteCodeDecodes) {
  expect_every_finite_code<E2M1>(kE2M1);
  expect_every_finite_code<E4M3>(kE4M3);
  expect_every_finite_code<E5M2>(kE5M2);
  expect_every_finite_code<Float16>(kFp16);
  expect_every_finite_code<BFloat16>(kBf16);
}

TEST(Minifloat, EveryTieGoesToTheEvenCodeAndOverflowSaturates) {
  expect_rounding_to_nearest_even<E2M1>(kE2M1);
  expect_rounding_to_nearest_even<E4M3>(kE4M3);
  expect_rounding_to_nearest_even<E5M2>(kE5M2);
}

TEST(Minifloat, PublishedValues) {
  for (const auto& [tie, value] :
       {std::pair{0.25F, 0}, {0.75F, 1}, {1.25F, 1}, {1.75F, 2}, {2.5F, 2}, {3.5F, 4}, {5.0F, 4}}) {
    EXPECT_EQ(E2M1::decode(E2M1::encode(tie)), value) << tie;
  }
  EXPECT_EQ(E2M1::decode(7), 6);
  EXPECT_EQ(E2M1::encode(-1e-9F), 8);
  EXPECT_EQ(E4M3::decode(0x7E), 448);
  EXPECT_EQ(E4M3::decode(0x01), 0x1p-9F);
  EXPECT_EQ(E5M2::decode(0x7B), 57344);
  EXPECT_EQ(E5M2::decode(0x01), 0x1p-16F);
  EXPECT_EQ(UE8M0::decode(134), 128);
}

TEST(Minifloat, NanAndInfinity) {
  for (const float nan : {NAN, -NAN, bit_cast<float>(0x7F800001)}) {
    EXPECT_EQ(E2M1::encode(nan), 7);
    EXPECT_TRUE(std::isnan(E4M3::decode(E4M3::encode(nan))));
    EXPECT_TRUE(std::isnan(E5M2::decode(E5M2::encode(nan))));
    EXPECT_TRUE(std::isnan(BFloat16::decode(BFloat16::encode(nan))));
    EXPECT_TRUE(std::isnan(UE8M0::decode(UE8M0::encode_ceiling(nan))));
  }
  EXPECT_TRUE(std::isnan(E4M3::decode(0xFF)));
  EXPECT_EQ(E5M2::decode(0x7C), INFINITY);
  EXPECT_EQ(E5M2::decode(0xFC), -INFINITY);
  for (const int code : {0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF})
    EXPECT_TRUE(std::isnan(E5M2::decode(code))) << code;
  EXPECT_EQ(Float16::decode(0x7C00), INFINITY);
  EXPECT_EQ(Float16::decode(0xFC00), -INFINITY);
  for (int code = 0x7C01; code <= 0x7FFF; ++code) ASSERT_TRUE(std::isnan(Float16::decode(code))) << code;
}

TEST(Minifloat, EveryBFloat16TieGoesToTheEvenCode) {
  for (int code = 0; code <= kBf16.largest_code; ++code) {
    const auto tie = static_cast<float>((kBf16.value(code) + kBf16.value(code + 1)) / 2);
    ASSERT_EQ(BFloat16::encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(BFloat16::encode(tie), code + code % 2);
    ASSERT_EQ(BFloat16::encode(-tie), 0x8000 + code + code % 2);
    ASSERT_EQ(BFloat16::encode(std::nextafter(tie, INFINITY)), code + 1);
  }
  EXPECT_EQ(BFloat16::decode(BFloat16::encode(FLT_MAX)), INFINITY);
}

TEST(Minifloat, EveryFloat16TieGoesToTheEvenCode) {
  for (int code = 0; code <= kFp16.largest_code; ++code) {
    const auto tie = static_cast<float>((kFp16.value(code) + kFp16.value(code + 1)) / 2);
    ASSERT_EQ(Float16::encode(static_cast<float>(kFp16.value(code))), code);
    ASSERT_EQ(Float16::encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(Float16::encode(tie), code + code % 2);
    ASSERT_EQ(Float16::encode(-tie), 0x8000 + code + code % 2);
    ASSERT_EQ(Float16::encode(std::nextafter(tie, INFINITY)), code + 1);
  }
  for (const float huge : {1e5F, FLT_MAX, INFINITY}) EXPECT_EQ(Float16::encode(-huge), 0xFC00) << huge;
  EXPECT_TRUE(std::isnan(Float16::decode(Float16::encode(NAN))));
}

TEST(Minifloat, TheFp8ScaleTakesTheGreatestValueTo256) {
  for (const float greatest : {0x1p-32F, 0.3F, 448.0F, 0x1p48F})
    EXPECT_EQ(greatest / fp8_activation_scale(greatest), 256) << greatest;
  for (const float tiny : {0.0F, FLT_TRUE_MIN, 0x1p-60F})
    EXPECT_EQ(fp8_activation_scale(tiny), 0x1p-40F) << tiny;
  for (const float huge : {0x1.01p48F, FLT_MAX, INFINITY})
    EXPECT_EQ(fp8_activation_scale(huge), INFINITY) << huge;
}

TEST(Minifloat, EveryUE8M0ByteAndTheFloatsBesideIt) {
  for (int code = 0; code < 255; ++code) {
    const float power = std::ldexp(1.0F, code - 127);
    ASSERT_EQ(UE8M0::decode(code), power);
    ASSERT_EQ(UE8M0::encode_ceiling(power), code);
    ASSERT_EQ(UE8M0::encode_ceiling(-power), code);
    ASSERT_EQ(UE8M0::encode_ceiling(std::nextafter(power, 0.0F)), code);
    ASSERT_EQ(UE8M0::encode_ceiling(std::nextafter(power, INFINITY)), std::min(code + 1, 254));
  }
  EXPECT_EQ(UE8M0::encode_ceiling(0), 0);
  EXPECT_EQ(UE8M0::encode_ceiling(INFINITY), 254);
}

}  // namespace
}  // namespace nybble::test
