#include <cmath>
#include <numbers>
#include <numeric>

#include "tests/backends/conformance.h"
#include "tests/support/kv_cache.h"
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
  HostMatrix queries;  // with any gates
  HostMatrix keys;
  HostMatrix values;
};

RopeCase random_case(const RopeOp& op, const std::vector<SequenceRun>& runs, bool norms) {
  const PagedBatch batch(runs, false);
  const int dimension = op.heads.dimension;
  RopeCase problem{op, batch, random_matrix(batch.tokens(), op.heads.qkv_width(), 1, 3), {}};
  for (int index = 0; index < op.pairs(); ++index) {
    problem.frequencies.push_back(static_cast<float>(std::pow(150000.0, -1.0 * index / op.pairs())));
  }
  if (norms) {
    problem.query_norm = random_matrix(1, dimension, 2, 0.5F, 1).values;
    problem.key_norm = random_matrix(1, dimension, 3, 0.5F, 1).values;
  }
  return problem;
}

constexpr uint8_t kUntouched = 0xFF;

// The rows of a cache that the step writes. All others must be as they were.
HostMatrix written_rows(StoredCache cache, float scale, const std::vector<int64_t>& rows) {
  HostMatrix written = cache.decode(scale).select_rows(rows);
  for (const int64_t row : rows) cache.fill_row(row, kUntouched);
  EXPECT_EQ(std::ranges::count(cache.bytes, kUntouched), std::ssize(cache.bytes))
      << "other slots of the cache changed";
  return written;
}

RopeResult run(Target<RopeOp> target, const RopeCase& problem) {
  const HeadShape& heads = problem.op.heads;
  const KvFormat format = problem.op.kv_format;
  const KvScales scales = awkward_scales(format);
  Rig rig(target.device());
  const auto empty =
      StoredCache::encode(HostMatrix(problem.batch.cache_rows(heads), heads.dimension, NAN), format);
  uint8_t* keys = rig.in_place_bytes("keys", empty.bytes);
  uint8_t* values = rig.in_place_bytes("values", empty.bytes);
  const RopeOp::Arguments arguments{
      .qkv = rig.in_place("qkv", problem.qkv, rig.activation_dtype(), problem.spacing),
      .frequencies = rig.input("frequencies", problem.frequencies),
      .query_norm = rig.input("query_norm", problem.query_norm),
      .key_norm = rig.input("key_norm", problem.key_norm),
      .batch = problem.batch.upload(rig),
      .cache = {keys, values, scales}};
  rig.run(*target.kernel, problem.op, arguments);
  const auto written = [&](const uint8_t* cache, float scale) {
    return written_rows({format, heads.dimension, rig.read_bytes(cache)}, scale,
                        problem.batch.step_rows(heads));
  };
  return {rig.read(arguments.qkv.slice_columns(0, heads.first_key_column())), written(keys, scales.keys),
          written(values, scales.values)};
}

RopeResult by_reference(RopeCase problem) {
  problem.op.kv_format = KvFormat::kFloat32;
  return run(reference_target<RopeOp>(), problem);
}

// What `rows` stand for once they have been in a cache.
HostMatrix quantized(const HostMatrix& rows, KvFormat format, float scale) {
  HostMatrix whole_pages = rows;
  whole_pages.rows = round_up(rows.rows, kPageTokens);
  whole_pages.values.resize(whole_pages.rows * rows.columns);
  return StoredCache::encode(whole_pages, format, scale).decode(scale).first_rows(rows.rows);
}

class Rope : public KernelTest<RopeOp> {
 protected:
  void expect_result(const RopeCase& problem, const RopeResult& expected) {
    if (!admits(problem.op, problem.batch.tokens())) return;
    SCOPED_TRACE(concat(problem.op.describe(), problem.key_norm.empty() ? ", " : ", norms, ",
                        problem.batch.describe()));
    const RopeResult actual = run(target(), problem);
    EXPECT_TRUE(is_close(actual.queries, expected.queries, tolerance(problem.op))) << "the queries";
    EXPECT_TRUE(is_close(actual.keys, expected.keys, kBFloat16Tolerance)) << "the cached keys";
    EXPECT_TRUE(is_close(actual.values, expected.values, 0)) << "the cached values";
  }

  void expect_agreement(const RopeCase& problem) {
    expect_result(problem, shared_result([&] { return by_reference(problem); }));
  }
};

TEST_P(Rope, HeadShapesWithAndWithoutNorms) {
  for (const HeadShape heads : {HeadShape{4, 4, 32},
                                {9, 3, 64},
                                {4, 2, 80},
                                {32, 4, 128},
                                {64, 8, 64},
                                {2, 1, 8},
                                {3, 1, 24},
                                {3, 1, 24, true},
                                {2, 1, 136},
                                {4, 2, 256}}) {
    for (const bool norms : {false, true}) {
      expect_agreement(random_case({heads}, {{0, 17}, {15, 1}, {30, 5}, {100, 1}}, norms));
    }
  }
}

TEST_P(Rope, PartOfAGatedHead) {
  for (const auto& [dimension, unrotated] : {std::pair{256, 192}, {256, 2}, {128, 64}, {32, 24}, {24, 22}}) {
    const RopeOp op{.heads = {6, 2, dimension, true}, .magnitude = 1.25F, .unrotated = unrotated};
    for (const bool norms : {false, true}) expect_agreement(random_case(op, {{0, 17}, {3000, 2}}, norms));
  }
}

TEST_P(Rope, EveryTokenCount) {
  for (const int64_t tokens : kTokenCounts)
    expect_agreement(random_case({{4, 2, 64}}, {{5, static_cast<int>(tokens)}}, true));
}

TEST_P(Rope, ManyTokensWhoseQueriesShareTheirAngles) {
  for (const RopeOp& op :
       {RopeOp{{12, 3, 80}}, {.heads = {8, 2, 256, true}, .unrotated = 192}, {.heads = {4, 1, 64, true}}}) {
    for (const bool norms : {false, true}) expect_agreement(random_case(op, {{0, 60}, {3000, 9}}, norms));
  }
}

TEST_P(Rope, FarPositionsYarnMagnitudeAndStrides) {
  RopeCase problem = random_case({{8, 2, 64}, 0.5F, 1.3466F}, {{131000, 40}, {32767, 2}, {1000000, 3}}, true);
  problem.spacing = Spacing::kPadded;
  expect_agreement(problem);
  problem.query_norm = problem.key_norm = {};
  expect_agreement(problem);
}

NYBBLE_TEST_AGAINST_REFERENCE(Rope, RopeOp);

using RopeInEveryFormat = Rope;

TEST_P(RopeInEveryFormat, QuantizesTurnedKeysAndPlainValues) {
  for (const KvFormat format : kQuantizedKvFormats) {
    for (const int dimension : {8, 16, 32, 64, 80, 96, 128, 160, 256}) {
      if (block_size(format) > 0 && dimension % block_size(format) != 0) continue;
      const RopeCase problem =
          random_case({{6, 3, dimension}, 1e-6F, 1.25F, format}, {{0, 17}, {15, 1}, {30, 5}}, true);
      if (!admits(problem.op, problem.batch.tokens())) continue;
      SCOPED_TRACE(problem.op.describe());
      const RopeResult exact = by_reference(problem);
      const RopeResult actual = run(target(), problem);
      const KvScales scales = awkward_scales(format);
      EXPECT_TRUE(is_close(actual.queries, exact.queries, tolerance(problem.op))) << "the queries";
      EXPECT_TRUE(is_close(actual.values, quantized(exact.values, format, scales.values), 0)) << "the values";
      // A key that differs in its last bits may take the next code, or its block the next scale.
      const HostMatrix keys = quantized(exact.keys, format, scales.keys);
      const auto differences =
          std::transform_reduce(keys.values.begin(), keys.values.end(), actual.keys.values.begin(), 0,
                                std::plus(), std::not_equal_to());
      EXPECT_LE(differences, 32) << "of " << keys.values.size() << " elements of keys";
      EXPECT_LE(relative_error(actual.keys, exact.keys), 1.02 * relative_error(keys, exact.keys));
    }
  }
}

TEST_P(RopeInEveryFormat, TiesAndExtremesGiveTheCodecsValues) {
  const std::vector<float> firsts = {0x1.FEp127F, -0x1.FEp127F, 65536, -512, 0x1p-120F, 0, 6, 448};
  for (const KvFormat format : kQuantizedKvFormats) {
    RopeCase problem = random_case({{1, 1, 32}, 0, 1, format}, {{0, static_cast<int>(firsts.size())}}, false);
    HostMatrix values(std::ssize(firsts), 32);
    for (int64_t token = 0; token < values.rows; ++token) {
      for (int column = 0; column < 32; ++column) {
        const float quarters = firsts[token] == 0 ? 0 : static_cast<float>(column % 16 * 3 - 23) / 4;
        problem.qkv.at(token, 64 + column) = values.at(token, column) =
            column == 1 ? firsts[token] : quarters;
      }
    }
    if (!admits(problem.op, values.rows)) continue;
    EXPECT_TRUE(
        is_close(run(target(), problem).values, quantized(values, format, awkward_scales(format).values), 0))
        << name_of(format);
  }
}

TEST_P(RopeInEveryFormat, NanOrInfinityMakesItsWholeRowNanAndNoOther) {
  const auto is_nan = [](float value) { return std::isnan(value); };
  for (const KvFormat format : kQuantizedKvFormats) {
    RopeCase problem = random_case({{1, 1, 96}, 0, 1, format}, {{0, 3}}, false);
    problem.qkv.at(0, 96 + 95) = NAN;
    problem.qkv.at(2, 2 * 96 + 40) = -INFINITY;
    if (!admits(problem.op, 3)) continue;
    RopeResult result = run(target(), problem);
    for (int64_t token = 0; token < 3; ++token) {
      EXPECT_EQ(std::ranges::count_if(result.keys.row(token), is_nan), token == 0 ? 96 : 0)
          << name_of(format);
      EXPECT_EQ(std::ranges::count_if(result.values.row(token), is_nan), token == 2 ? 96 : 0)
          << name_of(format);
    }
  }
}

NYBBLE_TEST_EVERY_KERNEL(RopeInEveryFormat, RopeOp);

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

TEST_P(RopeByHand, OnlyNormalisesTheRestOfAHeadAndLeavesGatesAlone) {
  // At position 2, the two pairs turn by a quarter and a half of a circle.
  constexpr float kEighth = std::numbers::pi_v<float> / 4;
  RopeCase problem{{.heads = {1, 1, 8, true}, .norm_epsilon = 0, .magnitude = 2, .unrotated = 4},
                   PagedBatch({{2, 1}}),
                   HostMatrix(1, 32),
                   {kEighth, 2 * kEighth}};
  problem.qkv.values = {1, 2, 3,  4,  5, 6, 7, 8,  9, 9, 9, 9, 9, 9, 9, 9,
                        3, 3, -3, -3, 3, 3, 3, -3, 8, 7, 6, 5, 4, 3, 2, 1};
  problem.key_norm = {1, 2, 3, 4, 5, 6, 7, 8};
  RopeResult expected{HostMatrix(1, 16), HostMatrix(1, 8), HostMatrix(1, 8)};
  expected.queries.values = {-6, -4, 2, -8, 5, 6, 7, 8, 9, 9, 9, 9, 9, 9, 9, 9};
  expected.keys.values = {6, -4, 2, 8, 5, 6, 7, -8};
  expected.values.values = {8, 7, 6, 5, 4, 3, 2, 1};
  expect_result(problem, expected);
}

NYBBLE_TEST_EVERY_KERNEL(RopeByHand, RopeOp);

}  // namespace
}  // namespace nybble::test
