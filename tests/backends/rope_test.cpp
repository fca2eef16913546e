#include <cmath>
#include <numbers>

#include "tests/backends/conformance.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

struct RopeCase {
  RopeOp op;
  PagedBatch batch;
  HostMatrix qkv;
  std::vector<float> frequencies;
  std::vector<float> query_norm = {};
  std::vector<float> key_norm = {};
  Spacing spacing = Spacing::kDense;
};

// Keys and values are [tokens * kv_heads, dimension], as read back from the cache.
struct RopeResult {
  HostMatrix queries;
  HostMatrix keys;
  HostMatrix values;
};

RopeCase random_case(const RopeOp& op, const std::vector<SequenceRun>& runs, bool norms) {
  const PagedBatch batch(runs, false);
  const int dimension = op.heads.dimension;
  RopeCase problem{
      op, batch, random_matrix(batch.tokens(), op.heads.query_width() + 2 * op.heads.kv_width(), 1, 3), {}};
  for (int index = 0; index < dimension / 2; ++index) {
    problem.frequencies.push_back(static_cast<float>(std::pow(150000.0, -2.0 * index / dimension)));
  }
  if (norms) {
    problem.query_norm = random_matrix(1, dimension, 2, 0.5F, 1).values;
    problem.key_norm = random_matrix(1, dimension, 3, 0.5F, 1).values;
  }
  return problem;
}

// The rows of a cache that the step writes. All others must be as they were.
HostMatrix written_rows(HostMatrix cache, const std::vector<int64_t>& rows, float untouched) {
  HostMatrix written = cache.select_rows(rows);
  for (const int64_t row : rows) std::ranges::fill(cache.row(row), untouched);
  EXPECT_TRUE(is_close(cache, HostMatrix(cache.rows, cache.columns, untouched), 0))
      << "other slots of the cache changed";
  return written;
}

RopeResult run(Target<RopeOp> target, const RopeCase& problem, DType cache_dtype) {
  constexpr float kUntouched = 1024;
  const HeadShape& heads = problem.op.heads;
  Rig rig(target.device());
  const HostMatrix cache(problem.batch.cache_rows(heads), heads.dimension, kUntouched);
  const MatrixView keys = rig.in_place("keys", cache, cache_dtype);
  const MatrixView values = rig.in_place("values", cache, cache_dtype);
  const RopeOp::Arguments arguments{
      .qkv = rig.in_place("qkv", problem.qkv, rig.activation_dtype(), problem.spacing),
      .frequencies = rig.input("frequencies", problem.frequencies),
      .query_norm = rig.input("query_norm", problem.query_norm),
      .key_norm = rig.input("key_norm", problem.key_norm),
      .batch = problem.batch.upload(rig),
      .cache = {keys.data, values.data, cache_dtype}};
  rig.run(*target.kernel, problem.op, arguments);
  const std::vector<int64_t> rows = problem.batch.step_rows(heads);
  return {rig.read(arguments.qkv.slice_columns(0, heads.query_width())),
          written_rows(rig.read(keys), rows, kUntouched), written_rows(rig.read(values), rows, kUntouched)};
}

class Rope : public KernelTest<RopeOp> {
 protected:
  void expect_result(const RopeCase& problem, const RopeResult& expected) {
    if (!admits(problem.op, problem.batch.tokens())) return;
    SCOPED_TRACE(concat(problem.op.describe(), problem.key_norm.empty() ? ", " : ", norms, ",
                        problem.batch.describe()));
    const RopeResult actual = run(target(), problem, DType::kBFloat16);
    EXPECT_TRUE(is_close(actual.queries, expected.queries, tolerance(problem.op))) << "the queries";
    EXPECT_TRUE(is_close(actual.keys, expected.keys, kBFloat16Tolerance)) << "the cached keys";
    EXPECT_TRUE(is_close(actual.values, expected.values, 0)) << "the cached values";
  }

  void expect_agreement(const RopeCase& problem) {
    expect_result(problem,
                  shared_result([&] { return run(reference_target<RopeOp>(), problem, DType::kFloat32); }));
  }
};

TEST_P(Rope, HeadShapesWithAndWithoutNorms) {
  for (const HeadShape heads :
       {HeadShape{4, 4, 32}, {9, 3, 64}, {4, 2, 80}, {32, 4, 128}, {64, 8, 64}, {2, 1, 8}, {3, 1, 24}}) {
    for (const bool norms : {false, true}) {
      expect_agreement(random_case({heads}, {{0, 17}, {15, 1}, {30, 5}, {100, 1}}, norms));
    }
  }
}

TEST_P(Rope, EveryTokenCount) {
  for (const int64_t tokens : kTokenCounts)
    expect_agreement(random_case({{4, 2, 64}}, {{5, static_cast<int>(tokens)}}, true));
}

TEST_P(Rope, FarPositionsYarnMagnitudeAndStrides) {
  RopeCase problem = random_case({{8, 2, 64}, 0.5F, 1.3466F}, {{131000, 40}, {32767, 2}, {1000000, 3}}, true);
  problem.spacing = Spacing::kPadded;
  expect_agreement(problem);
  problem.query_norm = problem.key_norm = {};
  expect_agreement(problem);
}

NYBBLE_TEST_AGAINST_REFERENCE(Rope, RopeOp);

using RopeByHand = Rope;

TEST_P(RopeByHand, PairsEachElementWithTheOneHalfAHeadOn) {
  // At position 2, the pairs turn by 0, a quarter, a half and three quarters of a circle.
  constexpr float kEighth = std::numbers::pi_v<float> / 4;
  RopeCase problem{
      {{1, 1, 8}, 0, 2}, PagedBatch({{2, 1}}), HostMatrix(1, 24), {0, kEighth, 2 * kEighth, 3 * kEighth}};
  problem.qkv.values = {1, 2, 3, 4, 5, 6, 7, 8, 3, 3, 3, 3, -3, -3, -3, -3, 8, 7, 6, 5, 4, 3, 2, 1};
  problem.key_norm = {1, 2, 3, 4, 1, 1, 1, 1};
  RopeResult expected{HostMatrix(1, 8), HostMatrix(1, 8), HostMatrix(1, 8)};
  expected.queries.values = {2, -12, -6, 16, 10, 4, -14, -8};
  expected.keys.values = {2, 2, -6, -2, -2, 4, 2, -8};
  expected.values.values = {8, 7, 6, 5, 4, 3, 2, 1};
  expect_result(problem, expected);
}

NYBBLE_TEST_EVERY_KERNEL(RopeByHand, RopeOp);

}  // namespace
}  // namespace nybble::test
