#include <cmath>

#include "tests/backends/conformance.h"
#include "tests/support/kv_cache.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

enum class Part : uint8_t { kWholeStep, kShortRuns, kAfterShortRuns };

struct AttentionCase {
  AttentionOp op;
  PagedBatch batch;
  HostMatrix queries;
  HostMatrix keys;
  HostMatrix values;
  std::vector<float> sinks = {};
  Spacing spacing = Spacing::kDense;
  KvScales scales = {};
  Part part = Part::kWholeStep;
  int32_t short_runs = 0;
  std::optional<int32_t> claimed_context = {};  // in place of the true RaggedBatch::longest_prompt_context

  // Large enough to take a good share of the softmax.
  AttentionCase& with_sinks() {
    sinks = random_matrix(1, op.heads.query_heads, 4, 2, 4).values;
    return *this;
  }

  AttentionCase& with_drafts(int longest_run) {
    op.longest_run = longest_run;
    return *this;
  }

  AttentionCase& in(KvFormat format) {
    op.kv_format = format;
    scales = awkward_scales(format);
    return *this;
  }

  // The same, with a float32 cache of the numbers that this one's stands for.
  [[nodiscard]] AttentionCase decoded() const {
    AttentionCase plain = *this;
    plain.keys = StoredCache::encode(keys, op.kv_format, scales.keys).decode(scales.keys);
    plain.values = StoredCache::encode(values, op.kv_format, scales.values).decode(scales.values);
    return plain.in(KvFormat::kFloat32);
  }
};

// Scores have a deviation of 2, so a few keys dominate and a missed one shows.
AttentionCase random_case(const HeadShape& heads, const std::vector<SequenceRun>& runs, int window = 0) {
  const PagedBatch batch(runs);
  return {{heads, 2 / std::sqrt(static_cast<float>(heads.dimension)), window},
          batch,
          random_matrix(batch.tokens(), heads.first_key_column(), 1),
          batch.random_cache(heads, 2),
          batch.random_cache(heads, 3)};
}

// Rows that the kernel must leave alone are zeros.
HostMatrix run(Target<AttentionOp> target, const AttentionCase& problem) {
  Rig rig(target.device());
  const DType dtype = rig.activation_dtype();
  const auto cached = [&](const char* name, const HostMatrix& rows, float scale) {
    return const_cast<uint8_t*>(
        rig.input(name, StoredCache::encode(rows, problem.op.kv_format, scale).bytes));
  };
  const int64_t rows = problem.queries.rows;
  const int64_t columns = problem.op.heads.query_width();
  const AttentionOp::Arguments whole{
      .queries = rig.input("queries", problem.queries, dtype, problem.spacing),
      .sinks = rig.input("sinks", problem.sinks),
      .batch = problem.batch.upload(rig, problem.short_runs),
      .cache = {cached("keys", problem.keys, problem.scales.keys),
                cached("values", problem.values, problem.scales.values), problem.scales},
      .output = problem.part == Part::kWholeStep ? rig.output("output", rows, columns, dtype, problem.spacing)
                                                 : rig.in_place("output", HostMatrix(rows, columns), dtype)};
  AttentionOp::Arguments arguments = whole;
  if (problem.part == Part::kShortRuns) arguments = whole.only_short_runs();
  if (problem.part == Part::kAfterShortRuns) arguments = whole.after_short_runs();
  if (problem.claimed_context) arguments.batch.longest_prompt_context = *problem.claimed_context;
  rig.run(*target.kernel, problem.op, arguments);
  return rig.read(whole.output);
}

HostMatrix by_reference(const AttentionCase& problem) {
  return run(reference_target<AttentionOp>(), problem.decoded());
}

class Attention : public KernelTest<AttentionOp> {
 protected:
  void expect_result(const AttentionCase& problem, const HostMatrix& expected) {
    if (!admits(problem.op, problem.batch.tokens())) return;
    SCOPED_TRACE(
        concat(problem.op.describe(), problem.sinks.empty() ? ", " : ", sinks, ", problem.batch.describe()));
    EXPECT_TRUE(is_close(run(target(), problem), expected, tolerance(problem.op)));
    if (backend() != Backend::kCuda) return;
    // With the first, no prompt's keys are split. With the second most are, among more blocks than they need.
    AttentionCase misled = problem;
    for (const int32_t context : {0, 100'000}) {
      misled.claimed_context = context;
      EXPECT_TRUE(is_close(run(target(), misled), expected, tolerance(problem.op))) << "claiming " << context;
    }
  }

  void expect_agreement(const AttentionCase& problem) {
    expect_result(problem, shared_result([&] { return by_reference(problem); }));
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

TEST_P(Attention, LargeBatchesOfOneTokenRuns) {
  std::vector<SequenceRun> runs(600);
  for (int index = 0; index < std::ssize(runs); ++index)
    runs[index].cached = index % 7 == 0 ? 0 : index * 37 % 90;
  expect_agreement(random_case({8, 4, 128}, runs));
  expect_agreement(random_case({16, 8, 64}, runs, 40).with_sinks().in(KvFormat::kFp8E4m3));
}

TEST_P(Attention, ManyShortPrompts) {
  std::vector<SequenceRun> runs(70);
  for (int index = 0; index < std::ssize(runs); ++index) runs[index] = {index % 3 * 16, 2 + index * 5 % 23};
  for (const int group : {1, 3, 8}) expect_agreement(random_case({group, 1, 32}, runs));
}

// The blocks then run in several waves, each of one round or a few.
TEST_P(Attention, MoreTilesThanMultiprocessors) {
  std::vector<SequenceRun> runs(110);
  for (int index = 0; index < std::ssize(runs); ++index) runs[index] = {index * 37 % 150, 1 + index % 3};
  for (const KvFormat format : {KvFormat::kBFloat16, KvFormat::kFp8E4m3}) {
    for (const int dimension : {64, 128, 256})
      expect_agreement(random_case({4, 4, dimension}, runs).in(format));
  }
}

// Hopper's blocks then take several tiles each, of one prompt or of many.
TEST_P(Attention, BlocksTakeTilesInTurn) {
  expect_agreement(random_case({128, 4, 8}, {{3, 650}}, 70).with_sinks());
  expect_agreement(random_case({128, 4, 136, true}, {{0, 290}}, 9).in(KvFormat::kFp8E4m3));
  // More than they have room for.
  std::vector<SequenceRun> runs(540);
  for (int index = 0; index < std::ssize(runs); ++index) runs[index] = {index % 5, 1 + index % 2};
  expect_agreement(random_case({8, 8, 8}, runs));
}

TEST_P(Attention, AShortPromptAfterALongContext) {
  for (const int cached : {255, 256, 700, 4700}) expect_agreement(random_case({8, 1, 128}, {{cached, 27}}));
  // Only some of these need every split, and the second needs one.
  const std::vector<SequenceRun> runs = {{1500, 30}, {0, 70}, {130, 2}, {640, 9}};
  for (const int window : {0, 257, 600}) {
    expect_agreement(random_case({7, 1, 64}, runs, window).with_sinks());
    expect_agreement(random_case({3, 1, 200, true}, runs, window));
  }
  AttentionCase problem = random_case({6, 2, 24, true}, runs).with_sinks();
  problem.spacing = Spacing::kPadded;
  expect_agreement(problem);
}

TEST_P(Attention, ANanKeyOrValueReachesEveryLaterTokenOfItsSequenceAlone) {
  const std::vector<SequenceRun> runs = {{37, 1}, {900, 1}, {20, 1}, {5, 40}, {3, 9}};
  for (const KvFormat format : kKvFormats) {
    for (const int dimension : {64, 96, 128, 256}) {
      for (const bool in_key : {true, false}) {
        AttentionCase problem = random_case({2, 1, dimension}, runs).in(format).with_drafts(40);
        if (!admits(problem.op, problem.batch.tokens())) continue;
        for (const auto& [sequence, position] : {std::pair{0, 37}, {1, 555}, {3, 4}}) {
          (in_key ? problem.keys : problem.values)
              .at(problem.batch.cache_row(problem.op.heads, sequence, position, 0), 9) = NAN;
        }
        HostMatrix output = run(target(), problem);
        for (int64_t token = 0; token < output.rows; ++token) {
          EXPECT_EQ(std::ranges::any_of(output.row(token), [](float value) { return std::isnan(value); }),
                    token != 2 && token < 43)
              << problem.op.describe() << (in_key ? ", key" : ", value") << ", token " << token;
        }
      }
    }
  }
}

TEST_P(Attention, ADraftEitherSideOfPagesAndRounds) {
  for (const int cached : {0, 11, 14, 59, 63, 64, 127, 1021, 4090, 6140, 9000}) {
    expect_agreement(random_case({8, 1, 128}, {{cached, 5}}).with_drafts(5));
  }
}

TEST_P(Attention, DraftsOfEveryLengthBesideOneTokenRuns) {
  const std::vector<SequenceRun> runs = {{300, 1}, {1500, 12}, {0, 2}, {62, 9}, {700, 1}, {129, 4}};
  for (const KvFormat format : kKvFormats) {
    for (const int dimension : {32, 64, 96, 128}) {
      expect_agreement(random_case({16, 2, dimension}, runs).with_drafts(12).with_sinks().in(format));
    }
  }
  for (const int window : {5, 128, 600})
    expect_agreement(random_case({6, 2, 64}, runs, window).with_drafts(12));
  expect_agreement(random_case({3, 1, 24}, runs).with_drafts(2));
  expect_agreement(random_case({32, 8, 64}, std::vector<SequenceRun>(64, {70, 4})).with_drafts(4));
}

TEST_P(Attention, WideGatedHeadsInEveryKindOfStep) {
  constexpr HeadShape kHeads{4, 2, 256, true};
  for (const int cached : {0, 15, 63, 64, 1030, 9300}) expect_agreement(random_case(kHeads, {{cached, 1}}));
  for (const int cached : {0, 29, 32, 4700})
    expect_agreement(random_case(kHeads, {{cached, 5}}).with_drafts(5));
  expect_agreement(random_case({6, 1, 256, true}, {{0, 150}, {200, 1}, {333, 23}}));
  expect_agreement(random_case({1, 1, 256, true}, {{2300, 9}}));  // a warp reads its page table twice
  expect_agreement(random_case({2, 1, 256, true}, std::vector<SequenceRun>(140, {70, 1})));  // none is split
  expect_agreement(random_case(kHeads, {{700, 3}, {0, 70}}, 300).with_sinks().with_drafts(70));
}

TEST_P(Attention, GatesOnHeadsOfEveryWidth) {
  for (const int dimension : {24, 64, 128, 200}) {
    AttentionCase problem = random_case({6, 2, dimension, true}, kMixedStep).with_sinks();
    problem.spacing = Spacing::kPadded;
    expect_agreement(problem);
    // Keys are split among blocks, except in a short window.
    for (const int window : {0, 100}) {
      expect_agreement(random_case({6, 2, dimension, true}, {{300, 3}}, window).with_drafts(3));
    }
  }
}

TEST_P(Attention, Groups) {
  for (const int group : {1, 2, 3, 5, 8, 16, 32}) {
    expect_agreement(random_case({2 * group, 2, 64}, kMixedStep).with_sinks());
    expect_agreement(random_case({2 * group, 2, 64}, {{300, 1}}));
  }
}

TEST_P(Attention, DimensionsAndStrides) {
  for (const int dimension : {8, 16, 24, 32, 64, 80, 96, 120, 128, 136, 200, 256}) {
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
    EXPECT_TRUE(is_close(run(target(), problem), by_reference(problem),
                         std::max(tolerance(problem.op), 64 * kFloatTolerance)))
        << sinks.size() << " sinks";
  }
}

TEST_P(Attention, LargeContexts) {
  expect_agreement(random_case({8, 1, 128}, {{4100, 1}}));
  expect_agreement(random_case({4, 2, 64}, {{3000, 1}, {5, 1}, {2047, 40}, {1500, 1}}).with_sinks());
  expect_agreement(random_case({2, 1, 32}, {{0, 1100}}));
  // A warp goes through its page table more than once.
  expect_agreement(random_case({1, 1, 16}, {{2300, 280}}).in(KvFormat::kFp8E5m2));
  expect_agreement(random_case({4, 2, 64}, {{3000, 3}}, 1000));
}

TEST_P(Attention, RealShapes) {
  for (const std::vector<SequenceRun>& runs : {std::vector<SequenceRun>{{1024, 1}}, {{100, 130}, {500, 1}}}) {
    expect_agreement(random_case({32, 4, 128}, runs));
    expect_agreement(random_case({16, 2, 256, true}, runs));
    expect_agreement(random_case({64, 8, 64}, runs).with_sinks());
    expect_agreement(random_case({64, 8, 64}, runs, 128).with_sinks());
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Attention, AttentionOp);

// The reference is among these kernels, and is held against itself on a float32 cache.
using AttentionInEveryFormat = Attention;

TEST_P(AttentionInEveryFormat, MixedStepsWindowsAndDimensions) {
  for (const KvFormat format : kQuantizedKvFormats) {
    for (const int dimension : {8, 16, 24, 32, 64, 80, 96, 128, 160, 256}) {
      if (block_size(format) > 0 && dimension % block_size(format) != 0) continue;
      expect_agreement(random_case({6, 2, dimension}, kMixedStep).in(format));
      expect_agreement(random_case({12, 1, dimension}, {{300, 1}, {3, 1}}, 37).with_sinks().in(format));
    }
  }
}

TEST_P(AttentionInEveryFormat, APromptOfMoreRoundsThanAnyRingHolds) {
  for (const KvFormat format : kQuantizedKvFormats) {
    for (const int dimension : {64, 128, 256})
      expect_agreement(random_case({4, 1, dimension}, {{650, 20}}).in(format));
  }
}

TEST_P(AttentionInEveryFormat, AShortPromptAfterALongContextInAWindow) {
  for (const KvFormat format : kQuantizedKvFormats) {
    for (const int dimension : {64, 128, 256})
      expect_agreement(
          random_case({2, 1, dimension, true}, {{900, 9}, {70, 3}}, 800).with_sinks().in(format));
  }
}

TEST_P(AttentionInEveryFormat, WideGatedHeadsWithDrafts) {
  for (const KvFormat format : kQuantizedKvFormats) {
    expect_agreement(random_case({3, 1, 256, true}, {{700, 4}, {30, 1}}).with_drafts(4).in(format));
  }
}

TEST_P(AttentionInEveryFormat, EveryCodeAndManyBlockScalesAreReadExactly) {
  // With a window of 1 the output is the token's own value.
  for (const KvFormat format : kQuantizedKvFormats) {
    AttentionCase problem = random_case({1, 1, 64}, {{0, 256}}, 1);
    problem.op.kv_format = format;
    HostMatrix expected(256, 64);
    for (int token = 0; token < 256; ++token) {
      for (int column = 0; column < 64; ++column) {
        const float mantissa =
            (1 + static_cast<float>(column % 8) / 8) * (column / 8 % 2 == 0 ? 1.0F : -1.0F);
        expected.at(token, column) = std::ldexp(mantissa, token % 40 - 20 - column / 16 * (token / 40));
      }
      std::ranges::copy(expected.row(token),
                        problem.values.row(problem.batch.cache_row(problem.op.heads, 0, token, 0)).begin());
    }
    if (!admits(problem.op, 256)) continue;
    EXPECT_TRUE(is_close(run(target(), problem), StoredCache::encode(expected, format).decode(), 0))
        << name_of(format);
  }
}

TEST_P(AttentionInEveryFormat, TwoCallsDivideAStepBetweenThem) {
  for (const KvFormat format : {KvFormat::kBFloat16, KvFormat::kNvfp4}) {
    AttentionCase problem = random_case({6, 2, 64}, {{40, 1}, {0, 1}, {200, 4}, {500, 30}, {9, 1}, {0, 2}})
                                .in(format)
                                .with_drafts(4);
    problem.short_runs = 3;
    const HostMatrix whole = by_reference(problem);
    for (const Part part : {Part::kShortRuns, Part::kAfterShortRuns}) {
      problem.part = part;
      HostMatrix expected = whole;
      for (int64_t row = 0; row < whole.rows; ++row) {
        if ((row < 6) != (part == Part::kShortRuns)) std::ranges::fill(expected.row(row), 0);
      }
      expect_result(problem, expected);
    }
  }
}

NYBBLE_TEST_EVERY_KERNEL(AttentionInEveryFormat, AttentionOp);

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

TEST_P(AttentionByHand, EachHeadsGateFollowsItsQuery) {
  // The only key's value is 4, whatever the query is.
  constexpr HeadShape kHeads{2, 1, 8, true};
  AttentionCase problem = random_case(kHeads, {{0, 1}});
  std::ranges::fill(problem.values.row(problem.batch.cache_row(kHeads, 0, 0, 0)), 4);
  std::ranges::copy(std::vector<float>{0, 0, 200, -200, INFINITY, -INFINITY, 0, 0},
                    &problem.queries.at(0, 8));
  std::fill_n(&problem.queries.at(0, 24), 8, 1.0F);
  HostMatrix expected(1, 16, 4 / (1 + std::exp(-1.0F)));
  std::ranges::copy(std::vector<float>{2, 2, 4, 0, 4, 0, 2, 2}, expected.values.begin());
  expect_result(problem, expected);
}

NYBBLE_TEST_EVERY_KERNEL(AttentionByHand, AttentionOp);

}  // namespace
}  // namespace nybble::test
