// FP8 weights, which only the host's back ends hold.
#include <gmock/gmock.h>

#include <cmath>

#include "nybble/layers/linear.h"
#include "nybble/plan/presets.h"
#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

constexpr WeightFormat kFp8 = WeightFormat::kFp8;

using Fp8WeightsLinear = LinearTest;

TEST_P(Fp8WeightsLinear, EveryTokenCount) {
  expect_agreement({random_weights({kFp8, 1, 256, 512}, 1)}, {kTokenCounts.begin(), kTokenCounts.end()});
}

TEST_P(Fp8WeightsLinear, ShapesThatEndInsideABlock) {
  for (const int64_t columns : {1, 24, 127, 129, 352, 2880}) {
    expect_agreement({random_weights({kFp8, 1, 0, columns}, 2, {140, 10, 27}).with_bias()}, {1, 9});
    expect_agreement({random_weights({kFp8, 1, 2 * 131, columns, true}, 3).with_bias()}, {1, 9});
  }
}

NYBBLE_TEST_ON_BACKENDS(Fp8WeightsLinear, LinearOp, Backend::kCpu);

using Fp8WeightsByHand = LinearTest;

// The product with an identity matrix gives the weights back.
TEST_P(Fp8WeightsByHand, EveryCodeMeetsItsOwnScale) {
  constexpr int64_t kRows = 300;
  constexpr int64_t kColumns = 260;
  const auto code = [](int64_t row, int64_t column) {
    const auto byte = static_cast<uint8_t>(3 * row + column);
    return E4M3::is_nan(byte) ? uint8_t{0} : byte;
  };
  HostMatrix identity(kColumns, kColumns);
  for (int64_t column = 0; column < kColumns; ++column) identity.at(column, column) = 1;

  // For the tensor, for each row, and for each block.
  for (const auto& [rows_per_scale, scales_per_row] : {std::pair{kRows, 1}, {1, 1}, {128, 3}}) {
    OwnedWeightMatrix owned("patterned", kFp8, kRows, kColumns);
    owned.add_fp8_scales(rows_per_scale, scales_per_row);
    for (size_t index = 0; index < owned.fp8_scales.size(); ++index) {
      owned.fp8_scales[index] = 0.003F * static_cast<float>(index + 1);
    }
    // Rows 1, 3, 5 ..., less the first ten of those: a slice of a slice.
    const WeightMatrix slice = owned.matrix.slice_rows(1, kRows / 2, 2).slice_rows(10, kRows / 2 - 10);
    HostMatrix expected(kColumns, slice.rows);
    for (int64_t output = 0; output < slice.rows; ++output) {
      const int64_t row = 21 + 2 * output;
      for (int64_t column = 0; column < kColumns; ++column) {
        owned.values[row * kColumns + column] = std::byte{code(row, column)};
        const int64_t index = row / rows_per_scale * scales_per_row + column / 128 % scales_per_row;
        expected.at(column, output) = E4M3::decode(code(row, column)) * owned.fp8_scales[index];
      }
    }
    const LinearProblem problem{{.stack = {{slice}, kFp8}}};
    EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(identity), expected, 0)) << rows_per_scale;
  }
}

NYBBLE_TEST_ON_BACKENDS(Fp8WeightsByHand, LinearOp, Backend::kReference, Backend::kCpu);

using Fp8WeightsMoe = MoeTest;

TEST_P(Fp8WeightsMoe, AloneAndBesideFp4) {
  const MoeSize size{.experts = 6, .top_k = 2, .hidden = 288, .width = 160};
  expect_agreement(random_moe(size, kFp8), {1, 8, 65});
  expect_agreement(like_gpt_oss(generated_moe(size, kFp8), 7), {1, 8, 65});
  MoeProblem mixed = random_moe(size, WeightFormat::kNvfp4);
  mixed.down = random_weights(size.down(kFp8), 4);
  expect_agreement(mixed, {1, 8, 65});
}

NYBBLE_TEST_ON_BACKENDS(Fp8WeightsMoe, MoeOp, Backend::kCpu);

TEST(Fp8Weights, AGpuRefusesThemWithTheRemedy) {
  const WeightStack stack = generated_weights({kFp8, 1, 256, 256}, 5).stack;
  EXPECT_THAT(
      [&] { Linear(stack, find_preset("h100").value(), {}); },
      testing::ThrowsMessage<Error>(testing::ContainsRegex("every kernel: .* only on the cpu device$")));
}

TEST(Fp8Weights, NanCodesAndScalesThatOverflowAreRefused) {
  OwnedWeightMatrix owned = materialize(WeightMatrix::generated("up_proj", kFp8, 200, 200, {}));
  const auto refuses_with = [](const char* pattern) {
    return testing::ThrowsMessage<Error>(testing::ContainsRegex(pattern));
  };
  const auto check = [&] { check_scales(owned.matrix); };
  for (const float scale : {NAN, INFINITY, 1e37F}) {
    owned.fp8_scales.back() = scale;
    EXPECT_THAT(check, refuses_with("up_proj has a scale of .* in row 128"));
  }
  owned.fp8_scales.back() = 0;
  EXPECT_NO_THROW(check());
  owned.values.back() = std::byte{0xFF};
  EXPECT_THAT(check, refuses_with("up_proj holds NaN in row 199"));
}

TEST(Fp8Weights, PackingAddsLittleToTheCheckpointsBytes) {
  const WeightShape shape{kFp8, 128, 2048, 768};
  EXPECT_LE(packed_bytes(Backend::kCpu, shape), shape.experts * shape.bytes_per_expert() * 104 / 100);
}

}  // namespace
}  // namespace nybble::test
