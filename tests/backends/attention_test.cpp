#include <cmath>

#include "tests/backends/conformance.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

struct AttentionCase {
  AttentionOp op;
  PagedBatch batch;
  HostMatrix queries;
  HostMatrix keys;
  HostMatrix values;
  std::vector<float> sinks = {};
  Spacing spacing = Spacing::kDense;

  // Large enough to take a good share of the softmax.
  AttentionCase& with_sinks() {
    sinks = random_matrix(1, op.heads.query_heads, 4, 2, 4).values;
    return *this;
  }
};

// Scores have a deviation of 2, so a few keys dominate and a missed one shows.
AttentionCase random_case(const HeadShape& heads, const std::vector<SequenceRun>& runs, int window = 0) {
  const PagedBatch batch(runs);
  return {{heads, 2 / std::sqrt(static_cast<float>(heads.dimension)), window},
          batch,
          random_matrix(batch.tokens(), heads.query_width(), 1),
          batch.random_cache(heads, 2),
          batch.random_cache(heads, 3)};
}

HostMatrix run(Target<AttentionOp> target, const AttentionCase& problem, DType cache_dtype) {
  Rig rig(target.device());
  const DType dtype = rig.activation_dtype();
  const AttentionOp::Arguments arguments{
      .queries = rig.input("queries", problem.queries, dtype, problem.spacing),
      .sinks = rig.input("sinks", problem.sinks),
      .batch = problem.batch.upload(rig),
      .cache = {rig.input("keys", problem.keys, cache_dtype).data,
                rig.input("values", problem.values, cache_dtype).data, cache_dtype},
      .output = rig.output("output", problem.queries.rows, problem.queries.columns, dtype, problem.spacing)};
  rig.run(*target.kernel, problem.op, arguments);
  return rig.read(arguments.output);
}

class Attention : public KernelTest<AttentionOp> {
 protected:
  void expect_result(const AttentionCase& problem, const HostMatrix& expected) {
    if (!admits(problem.op, problem.batch.tokens())) return;
    SCOPED_TRACE(
        concat(problem.op.describe(), problem.sinks.empty() ? ", " : ", sinks, ", problem.batch.describe()));
    EXPECT_TRUE(is_close(run(target(), problem, DType::kBFloat16), expected, tolerance(problem.op)));
  }

  void expect_agreement(const AttentionCase& problem) {
    expect_result(problem, shared_result([&] {
                    return run(reference_target<AttentionOp>(), problem, DType::kFloat32);
                  }));
  }
};

const std::vector<SequenceRun> kMixedStep = {{0, 1}, {0, 35}, {15, 1}, {16, 1}, {70, 19}, {200, 1}, {31, 2}};

TEST_P(Attention, PrefillAtEveryTokenCount) {
  for (const int64_t tokens : kTokenCounts)
    expect_agreement(random_case({4, 2, 64}, {{0, static_cast<int>(tokens)}}));
}

TEST_P(Attention, DecodeEitherSideOfPageAndTileBoundaries) {
  for (const int cached : {0, 1, 14, 15, 16, 31, 32, 63, 64, 127, 128, 255, 256, 1023, 1024}) {
    expect_agreement(random_case({8, 2, 128}, {{cached, 1}}));
  }
}

TEST_P(Attention, DecodeOfManySequences) {
  std::vector<SequenceRun> runs(65);
  for (int index = 0; index < std::ssize(runs); ++index) runs[index].cached = index * 37 % 150;
  expect_agreement(random_case({6, 2, 64}, runs));
}

TEST_P(Attention, Groups) {
  for (const int group : {1, 2, 3, 5, 8, 16, 32}) {
    expect_agreement(random_case({2 * group, 2, 64}, kMixedStep).with_sinks());
    expect_agreement(random_case({2 * group, 2, 64}, {{300, 1}}));
  }
}

TEST_P(Attention, DimensionsAndStrides) {
  for (const int dimension : {8, 16, 24, 32, 64, 80, 96, 120, 128}) {
    AttentionCase problem = random_case({6, 3, dimension}, kMixedStep);
    problem.spacing = Spacing::kPadded;
    expect_agreement(problem);
  }
}

TEST_P(Attention, Windows) {
  for (const int window : {1, 5, 16, 17, 128}) {
    expect_agreement(random_case({8, 1, 64}, kMixedStep, window));
    expect_agreement(random_case({2, 2, 32}, {{0, 200}, {127, 1}, {128, 1}, {500, 70}}, window).with_sinks());
    expect_agreement(random_case({8, 1, 64}, {{700, 1}}, window).with_sinks());
  }
}

TEST_P(Attention, ScoresAndSinksBeyondTheRangeOfExp) {
  AttentionCase problem = random_case({4, 2, 64}, kMixedStep);
  // One element of every key adds about +128 to the scores of even heads, and -128 to those of odd ones.
  for (int64_t row = 0; row < problem.keys.rows; ++row) problem.keys.at(row, 0) = 16;
  for (int64_t token = 0; token < problem.queries.rows; ++token) {
    for (int64_t head = 0; head < 4; ++head) problem.queries.at(token, head * 64) = head % 2 == 0 ? 32 : -32;
  }
  if (!admits(problem.op, problem.batch.tokens())) return;
  for (const std::vector<float>& sinks : {std::vector<float>{}, {130, -126, -200, 200}}) {
    problem.sinks = sinks;
    // Scores of this size have 64 times the rounding error in float32.
    EXPECT_TRUE(is_close(run(target(), problem, DType::kBFloat16),
                         run(reference_target<AttentionOp>(), problem, DType::kBFloat16),
                         std::max(tolerance(problem.op), 64 * kFloatTolerance)))
        << sinks.size() << " sinks";
  }
}

TEST_P(Attention, LargeContexts) {
  expect_agreement(random_case({8, 1, 128}, {{4100, 1}}));
  expect_agreement(random_case({4, 2, 64}, {{3000, 1}, {5, 1}, {2047, 40}, {1500, 1}}).with_sinks());
  expect_agreement(random_case({2, 1, 32}, {{0, 1100}}));
  expect_agreement(random_case({4, 2, 64}, {{3000, 3}}, 1000));
}

TEST_P(Attention, RealShapes) {
  for (const std::vector<SequenceRun>& runs : {std::vector<SequenceRun>{{1024, 1}}, {{100, 130}, {500, 1}}}) {
    expect_agreement(random_case({32, 4, 128}, runs));
    expect_agreement(random_case({64, 8, 64}, runs).with_sinks());
    expect_agreement(random_case({64, 8, 64}, runs, 128).with_sinks());
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Attention, AttentionOp);

using AttentionByHand = Attention;

TEST_P(AttentionByHand, WindowSinkAndGroups) {
  // Key p scores p, and its value is p + 1 in KV head 0 and the negative in KV head 1.
  constexpr HeadShape kHeads{4, 2, 8};
  AttentionCase problem = random_case(kHeads, {{15, 2}}, 2);
  problem.op.scale = 0.125F;
  problem.queries = HostMatrix(2, 32, 1);
  problem.sinks = {14, 15, 16, 17};
  for (int position = 0; position < 17; ++position) {
    for (int head = 0; head < 2; ++head) {
      const int64_t row = problem.batch.cache_row(kHeads, 0, position, head);
      std::ranges::fill(problem.keys.row(row), position);
      std::ranges::fill(problem.values.row(row), head == 0 ? position + 1 : -position - 1);
    }
  }
  HostMatrix expected(2, 32);
  for (int token = 0; token < 2; ++token) {
    const double position = 15 + token;
    for (int column = 0; column < 32; ++column) {
      const double sum = std::exp(position - 1) * position + std::exp(position) * (position + 1);
      const double total = std::exp(position - 1) + std::exp(position) + std::exp(problem.sinks[column / 8]);
      expected.at(token, column) = static_cast<float>((column < 16 ? sum : -sum) / total);
    }
  }
  expect_result(problem, expected);
}

NYBBLE_TEST_EVERY_KERNEL(AttentionByHand, AttentionOp);

}  // namespace
}  // namespace nybble::test
