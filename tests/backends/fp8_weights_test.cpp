// FP8 weights by activations that are not quantised.
#include <gmock/gmock.h>

#include <cmath>

#include "nybble/backends/cuda/weights/layout.h"
#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

constexpr WeightFormat kFp8 = WeightFormat::kFp8;

using Fp8WeightsLinear = LinearTest;

TEST_P(Fp8WeightsLinear, EveryTokenCount) {
  expect_agreement({random_weights({kFp8, 1, 256, 512}, 1)}, {kTokenCounts.begin(), kTokenCounts.end()});
}

TEST_P(Fp8WeightsLinear, ShapesThatEndInsideABlock) {
  for (const int64_t columns : {24, 136, 352, 2880}) {
    expect_agreement({random_weights({kFp8, 1, 0, columns}, 2, {136, 8, 27}).with_bias()}, {1, 9});
    expect_agreement({random_weights({kFp8, 1, 2 * 131, columns, true}, 3).with_bias()}, {1, 9});
  }
}

// Inputs undo the scales, so that every block counts alike. Some blocks have no weights at all.
TEST_P(Fp8WeightsLinear, BlocksOfVeryDifferentScales) {
  constexpr std::array kSizes = {0.0F, 1.0F, 0x1p-20F, 0.0F, 0.0F, -0x1p10F, 0x1p-25F, 1.0F, 0.0F};
  const LinearProblem problem{random_weights({kFp8, 1, 256, kFp8WeightBlock * std::ssize(kSizes)}, 6)};
  std::vector<float>& scales = problem.weights.storage.front()->fp8_scales;
  for (size_t index = 0; index < scales.size(); ++index) scales[index] *= kSizes[index % kSizes.size()];
  HostMatrix input = random_matrix(65, problem.op().weight.columns, 7);
  for (size_t index = 0; index < input.values.size(); ++index) {
    const float size = kSizes[index / kFp8WeightBlock % kSizes.size()];
    if (size != 0) input.values[index] /= size;
  }
  expect_agreement_on(problem, input, {1, 65});
}

TEST_P(Fp8WeightsLinear, GeneratedWeights) {
  expect_agreement({generated_weights({kFp8, 1, 300, 392}, 8)}, {1, 33});
}

NYBBLE_TEST_AGAINST_REFERENCE(Fp8WeightsLinear, LinearOp);

using Fp8WeightsOnTheCpu = LinearTest;

TEST_P(Fp8WeightsOnTheCpu, AnyShape) {
  for (const int64_t columns : {1, 127, 129}) {
    expect_agreement({random_weights({kFp8, 1, 0, columns}, 2, {140, 10, 27}).with_bias()}, {1, 9});
  }
}

NYBBLE_TEST_ON_BACKENDS(Fp8WeightsOnTheCpu, LinearOp, Backend::kCpu);

using Fp8WeightsByHand = LinearTest;

// The product with an identity matrix gives the weights back.
TEST_P(Fp8WeightsByHand, EveryCodeMeetsItsOwnScale) {
  constexpr int64_t kRows = 300;
  constexpr int64_t kColumns = 264;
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
    // Rows 1, 3, 5 ..., less the first eight of those: a slice of a slice.
    const WeightMatrix slice = owned.matrix.slice_rows(1, kRows / 2, 2).slice_rows(8, kRows / 2 - 8);
    HostMatrix expected(kColumns, slice.rows);
    for (int64_t output = 0; output < slice.rows; ++output) {
      const int64_t row = 17 + 2 * output;
      for (int64_t column = 0; column < kColumns; ++column) {
        owned.values[row * kColumns + column] = std::byte{code(row, column)};
        const int64_t index = row / rows_per_scale * scales_per_row + column / 128 % scales_per_row;
        expected.at(column, output) = E4M3::decode(code(row, column)) * owned.fp8_scales[index];
      }
    }
    const LinearProblem problem{{.stack = {{slice}, kFp8}}};
    if (!admits(problem.op(), kColumns)) continue;
    // A GPU takes its sums from one block's scale to the next, which rounds.
    const double allowed = backend() == Backend::kCuda && scales_per_row > 1 ? 1e-6 : 0;
    EXPECT_TRUE(
        is_close(LinearRunner(target(), problem).run(identity, {.float_output = true}), expected, allowed))
        << rows_per_scale;
  }
}

NYBBLE_TEST_EVERY_KERNEL(Fp8WeightsByHand, LinearOp);

using Fp8WeightsMoe = MoeTest;

TEST_P(Fp8WeightsMoe, AloneAndBesideFp4) {
  const MoeSize size{.experts = 6, .top_k = 2, .hidden = 288, .width = 160};
  expect_agreement(random_moe(size, kFp8), {1, 8, 65, 200, 380});
  expect_agreement(like_gpt_oss(generated_moe(size, kFp8), 7), {1, 8, 65});
  MoeProblem mixed = random_moe(size, WeightFormat::kNvfp4);
  mixed.down = random_weights(size.down(kFp8), 4);
  expect_agreement(mixed, {1, 8, 65});
}

NYBBLE_TEST_AGAINST_REFERENCE(Fp8WeightsMoe, MoeOp);

TEST(Fp8Weights, AGpuRefusesBlocksThatStartInsideItsGroupsOfRows) {
  const WeightShape layer{kFp8, 1, 300, 256};
  const OwnedWeightMatrix owned = materialize(WeightMatrix::generated("k_proj", kFp8, 200, 256, {}));
  const auto packing = [&](int64_t first, int64_t rows, int64_t first_row) {
    return [&, first, rows, first_row] {
      cuda::require_aligned_fp8_blocks(owned.matrix.slice_rows(first, rows), layer, first_row);
    };
  };
  const auto refused =
      testing::ThrowsMessage<Error>(testing::ContainsRegex("k_proj: .* multiples of 8 rows"));
  EXPECT_NO_THROW(packing(0, 200, 96)());
  EXPECT_NO_THROW(packing(8, 140, 160)());  // the layer's last rows
  EXPECT_THAT(packing(0, 200, 100), refused);
  EXPECT_THAT(packing(0, 140, 0), refused);
  EXPECT_THAT(packing(4, 192, 0), refused);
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
  for (const Backend backend : {Backend::kCpu, Backend::kCuda}) {
    EXPECT_LE(packed_bytes(backend, shape), shape.experts * shape.bytes_per_expert() * 104 / 100);
  }
}

}  // namespace
}  // namespace nybble::test
