#include <gmock/gmock.h>

#include <cmath>

#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

using Linear = LinearTest;

TEST_P(Linear, EveryTokenCount) {
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement({random_weights({format, 1, 256, 512}, 1)}, {kTokenCounts.begin(), kTokenCounts.end()});
  }
}

TEST_P(Linear, GatedAtEveryTokenCount) {
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement({random_weights({format, 1, 2 * 160, 352, true}, 2)},
                     {kTokenCounts.begin(), kTokenCounts.end()});
  }
}

TEST_P(Linear, Groups) {
  for (const WeightFormat format : kResidentFormats) {
    for (const auto& [groups, rows, columns] : {std::tuple{3, 256, 160}, {2, 512, 64}, {8, 16, 96}}) {
      expect_agreement(
          {.weights = random_weights({format, 1, int64_t{groups} * rows, columns}, 3).with_bias(),
           .groups = groups},
          {1, 9, 130}, {.spacing = Spacing::kPadded});
    }
  }
}

TEST_P(Linear, MoreTokensThanOnePassTakes) {
  for (const WeightFormat format : kFp4Formats)
    expect_agreement({random_weights({format, 1, 48, 64}, 3)}, {513, 1100});
}

// A block may then take several strips, and the last block fewer.
TEST_P(Linear, MoreStripsThanMultiprocessors) {
  for (const WeightFormat format : kResidentFormats) {
    for (const bool gated : {false, true})
      expect_agreement({random_weights({format, 1, 4426, 544, gated}, 3).with_bias()}, {1, 7, 11, 39});
  }
}

// A multiprocessor's share is then more than its shared memory holds.
TEST_P(Linear, LargeWeightsForFewTokens) {
  for (const WeightFormat format : kResidentFormats)
    expect_agreement({random_weights({format, 1, 4240, 4128}, 3)}, {1, 3});
}

// Several tiles of tokens fill the GPU, so a block takes several strips, each longer than its ring of stages.
TEST_P(Linear, LongStripsForManyTokens) {
  for (const WeightFormat format : kResidentFormats)
    expect_agreement({random_weights({format, 1, 264, 2624}, 3)}, {300});
}

// The counts suit ever longer tiles of tokens, of which a block takes several in turn.
TEST_P(Linear, LargeProductsOfMoreTilesThanMultiprocessors) {
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement({random_weights({format, 1, 17000, 352}, 3).with_bias()}, {20, 60, 120, 250});
    expect_agreement({random_weights({format, 1, 1032, 608}, 3)}, {3500});
  }
}

TEST_P(Linear, AwkwardWidths) {
  for (const WeightFormat format : kResidentFormats) {
    for (const int64_t columns : {32, 160, 352, 672, 2880}) {
      expect_agreement({random_weights({format, 1, 96, columns}, 4)}, {1, 9, 65});
    }
  }
  for (const int64_t columns : {16, 48, 176}) {
    expect_agreement({random_weights({WeightFormat::kNvfp4, 1, 64, columns}, 5)}, {1, 9, 65});
  }
  for (const int64_t columns : {8, 24, 232}) {
    expect_agreement({random_weights({WeightFormat::kBFloat16, 1, 64, columns}, 6)}, {1, 9, 65});
  }
}

TEST_P(Linear, RowsThatDoNotFillATile) {
  for (const WeightFormat format : kResidentFormats) {
    for (const int64_t outputs : {24, 37, 100, 259}) {
      expect_agreement({random_weights({format, 1, outputs, 128}, 7).with_bias()}, {1, 8, 33});
      expect_agreement({random_weights({format, 1, 2 * outputs, 128, true}, 8).with_bias()}, {1, 8, 33});
    }
  }
  // The router of a model with few experts.
  expect_agreement({random_weights({WeightFormat::kBFloat16, 1, 4, 128}, 9).with_bias()}, {1, 8, 33},
                   {.float_output = true});
}

TEST_P(Linear, BiasStridesAndFloatOutput) {
  for (const WeightFormat format : kResidentFormats) {
    for (const bool gated : {false, true}) {
      const LinearProblem problem{random_weights({format, 1, 144, 160, gated}, 10).with_bias(),
                                  GatedActivation::gpt_oss(1.5F)};
      expect_agreement(problem, {1, 7, 17, 130}, {.spacing = Spacing::kPadded});
      expect_agreement(problem, {1, 7, 17, 130}, {.spacing = Spacing::kPadded, .float_output = true});
    }
  }
}

TEST_P(Linear, StackedProjectionsThatEndInsideATile) {
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement({random_weights({format, 1, 0, 96}, 11, {44, 10, 27}).with_bias()}, {1, 17});
  }
}

TEST_P(Linear, SourceRowsThatInterleave) {
  for (const WeightFormat format : kResidentFormats) {
    TestWeights weights = random_weights({format, 1, 144, 96}, 12);
    const WeightMatrix both = weights.stack.matrices.front();
    weights.stack.matrices = {both.slice_rows(0, 72, 2), both.slice_rows(1, 72, 2)};
    weights.stack.gated = true;
    expect_agreement({weights}, {1, 17});
  }
}

TEST_P(Linear, ActivationOutliers) {
  HostMatrix input = random_matrix(33, 1024, 13);
  for (int64_t token = 0; token < input.rows; ++token) {
    for (const int64_t column : {5, 400, 1023}) input.at(token, column) *= 1024;
  }
  std::ranges::fill(input.row(2), 0);
  for (float& value : input.row(3)) value = std::ldexp(value, -60);
  for (float& value : input.row(4)) value = std::ldexp(value, 60);
  for (const WeightFormat format : kResidentFormats) {
    expect_agreement_on({random_weights({format, 1, 128, 1024}, 14)}, input, {1, 8, 33});
  }
}

TEST_P(Linear, NanInputStaysInItsRow) {
  for (const WeightFormat format : kResidentFormats) {
    const LinearProblem problem{random_weights({format, 1, 40, 160}, 15)};
    if (!admits(problem.op(), 3)) continue;
    const LinearRunner runner(target(), problem);
    HostMatrix input = random_matrix(3, 160, 16);
    const HostMatrix clean = runner.run(input);
    input.at(1, 2) = NAN;
    HostMatrix output = runner.run(input);
    const std::vector<int64_t> others = {0, 2};
    EXPECT_TRUE(is_close(output.select_rows(others), clean.select_rows(others), 0)) << name_of(format);
    EXPECT_TRUE(std::ranges::all_of(output.row(1), [](float value) { return std::isnan(value); }))
        << name_of(format);
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Linear, LinearOp);

using LinearByHand = LinearTest;

TEST_P(LinearByHand, GeneratedWeightsAreTheSameOnEveryDevice) {
  constexpr int64_t kColumns = 160;
  constexpr float kOne = 127.0F / 128;  // exact in bf16, and as a block of int8
  HostMatrix input(kColumns, kColumns);
  for (int64_t column = 0; column < kColumns; ++column) input.at(column, column) = kOne;
  for (const WeightFormat format : kResidentFormats) {
    const LinearProblem problem{generated_weights({format, 1, 0, kColumns}, 17, {48, 21, 16})};
    if (!admits(problem.op(), kColumns)) continue;
    HostMatrix expected(kColumns, problem.op().weight.rows);
    std::vector<float> values(kColumns);
    int64_t output = 0;
    for (const WeightMatrix& matrix : problem.weights.stack.matrices) {
      const OwnedWeightMatrix bytes = materialize(matrix);
      for (int64_t row = 0; row < matrix.rows; ++row, ++output) {
        decode_row(bytes.matrix, row, values);
        for (int64_t column = 0; column < kColumns; ++column)
          expected.at(column, output) = kOne * values[column];
      }
    }
    // Only the product with the global scale rounds.
    EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(input, {.float_output = true}), expected, 2e-7))
        << name_of(format);
  }
}

TEST_P(LinearByHand, ClampsCapTheGateAboveAndUpOnBothSides) {
  const double capped = 10 / (1 + std::exp(-10.0));
  const double negative = -30 / (1 + std::exp(30.0));
  const std::array<std::array<double, 3>, 4> cases = {
      {{30, 30, 10 * capped}, {30, -30, -10 * capped}, {-30, 30, 10 * negative}, {-30, -30, -10 * negative}}};
  for (const WeightFormat format : kResidentFormats) {
    for (const auto [gate, up, answer] : cases) {
      LinearProblem problem{{}, {.limit = 10}};
      problem.weights.add(diagonal_matrix(format, 32, static_cast<float>(gate / 10)));
      problem.weights.add(diagonal_matrix(format, 32, static_cast<float>(up / 10)));
      problem.weights.stack.gated = true;
      if (!admits(problem.op(), 2)) continue;
      EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(HostMatrix(2, 32, 10)),
                           HostMatrix(2, 32, static_cast<float>(answer)), tolerance(problem.op())))
          << name_of(format) << ", gate " << gate << ", up " << up;
    }
  }
}

// Identity matrices, one below the other, give the input back.
TEST_P(LinearByHand, EachGroupOfRowsMeetsItsOwnColumns) {
  LinearProblem problem{.groups = 3};
  for (int group = 0; group < problem.groups; ++group)
    problem.weights.add(diagonal_matrix(WeightFormat::kBFloat16, 256, 1));
  const HostMatrix input = random_matrix(9, problem.op().input_columns(), 1);
  if (!admits(problem.op(), input.rows)) return;
  EXPECT_TRUE(is_close(LinearRunner(target(), problem).run(input), input, 0));
}

NYBBLE_TEST_EVERY_KERNEL(LinearByHand, LinearOp);

TEST(WeightShapes, AWidthOf232IsRefusedWithTheTensorAndTheRule) {
  const std::vector<uint16_t> values(size_t{16} * 232);
  for (const WeightFormat format : kFp4Formats) {
    const WeightStack stack{
        {WeightMatrix::dense("mlp.down_proj", WeightFormat::kBFloat16, 16, 232, values.data())}, format};
    EXPECT_THAT([&] { return stack.shape(); }, testing::ThrowsMessage<Error>(testing::ContainsRegex(concat(
                                                   "mlp.down_proj.*232.*multiple.*", block_size(format)))));
  }
}

TEST(WeightShapes, PackingAddsLittleToTheCheckpointsBytes) {
  for (const Backend backend : {Backend::kCpu, Backend::kCuda}) {
    for (const WeightFormat format : kResidentFormats) {
      const auto growth = [&](const WeightShape& shape) {
        return static_cast<double>(packed_bytes(backend, shape)) /
               static_cast<double>(shape.experts * shape.bytes_per_expert());
      };
      SCOPED_TRACE(concat(name_of(backend), " ", name_of(format)));
      EXPECT_LE(growth({format, 32, 5760, 2880, true}), 1.02);
      EXPECT_LE(growth({format, 32, 2880, 2880}), 1.02);
      EXPECT_LE(growth({format, 128, 2048, 768}), 1.05);
      EXPECT_LE(growth({format, 1, 960, 576}), 1.05);
    }
  }
}

}  // namespace
}  // namespace nybble::test
