#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "nybble/backends/reference/operations.h"
#include "nybble/formats/generated.h"
#include "tests/backends/conformance.h"
#include "tests/support/host_rows.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

using enum KvFormat;

constexpr int kSize = 128;
constexpr int kRotated = 64;
constexpr int32_t kUnwritten = -7;

SelectEntriesOp op_of(int heads, int top_k, KvFormat format = kFp8E4m3) {
  return {{512, kRotated, 128, kIndexedRatio, kSize, format}, heads, top_k, 1 << 20};
}

// One token, which sees this many entries.
SequenceRun seeing(int entries) { return {entries * kIndexedRatio, 1}; }

struct SelectCase {
  SelectEntriesOp op;
  std::vector<SequenceRun> runs;
  int32_t short_runs = 0;
  std::vector<float> frequencies;
  std::vector<int32_t> sequences;
  std::vector<int32_t> positions;
  HostMatrix queries;
  HostMatrix weights;
  HostRows keys;

  void copy_key(int sequence, int target, int source) {
    std::memmove(keys.row(sequence, target), keys.row(sequence, source), op.shape.index_row().bytes());
  }
};

// Back ends round a value differently if it is very near the middle of two FP4 codes, and that would move
// every score. So this picks a transformed query that keeps clear of those, and works back to the one that
// gives it.
void make_query(std::span<float> query, uint64_t seed, int position, std::span<const float> frequencies) {
  constexpr float kClearance = 0.05F;
  uint64_t draws = 0;
  for (int index = 0; index < kSize; ++index) {
    float value = 5.5F;  // which sets its block's scale
    while (index % IndexRow::kBlock != static_cast<int>(seed % IndexRow::kBlock)) {
      value = 11.8F * (random_unit(seed, draws++) - 0.5F);
      if (E2M1::encode(value - kClearance) == E2M1::encode(value + kClearance)) break;
    }
    query[index] = std::ldexp(value, static_cast<int>(seed >> index / IndexRow::kBlock & 1) - 2) /
                   std::sqrt(float{kSize});
  }
  for (int distance = 1; distance < kSize; distance *= 2) {
    for (int low = 0; low < kSize; ++low) {
      if ((low & distance) == 0)
        query[low] += std::exchange(query[low + distance], query[low] - query[low + distance]);
    }
  }
  for (float* pair = &query[kSize - kRotated]; const float frequency : frequencies) {
    const float angle = static_cast<float>(position) * frequency;
    const float first = pair[0];
    pair[0] = first * std::cos(angle) + pair[1] * std::sin(angle);
    pair[1] = pair[1] * std::cos(angle) - first * std::sin(angle);
    pair += 2;
  }
  std::ranges::transform(query, query.begin(), round_to_bfloat16);
}

// Its keys' blocks have scales of several sizes, and some weights are negative.
SelectCase random_case(const SelectEntriesOp& op, const std::vector<SequenceRun>& runs,
                       int32_t short_runs = 0) {
  SelectCase made{op, runs, short_runs, random_matrix(1, kRotated / 2, 1, 0.3F).values, {}, {}, {}, {}, {}};
  std::vector<RowRange> ranges;
  for (int32_t sequence = 0; const auto [cached, tokens] : runs) {
    ranges.push_back({0, (cached + tokens) / kIndexedRatio});
    made.sequences.insert(made.sequences.end(), tokens, sequence++);
    for (int position = cached; position < cached + tokens; ++position) made.positions.push_back(position);
  }
  const int64_t tokens = std::ssize(made.positions);
  made.weights = random_matrix(tokens, op.heads, 2, 1, 0.3F);
  made.queries = HostMatrix(tokens, int64_t{op.heads} * kSize);
  for (int64_t head = 0; head < tokens * op.heads; ++head) {
    make_query(std::span(made.queries.values).subspan(head * kSize, kSize), mix_bits(head + 1),
               made.positions[head / op.heads], made.frequencies);
  }
  const IndexRow stored = op.shape.index_row();
  made.keys = HostRows(ranges, kCompressedPageTokens / kIndexedRatio, stored.bytes());
  std::vector<float> key(kSize);
  for (int sequence = 0; sequence < std::ssize(runs); ++sequence) {
    for (int entry = 0; entry < ranges[sequence].end; ++entry) {
      const uint64_t seed = random_bits(sequence, entry);
      for (int index = 0; index < kSize; ++index) {
        const auto size = static_cast<float>(1 + (seed >> 2 * (index / IndexRow::kBlock) & 3));
        key[index] = size * (random_unit(seed, index) - 0.5F);
      }
      stored.encode(key, made.keys.row(sequence, entry));
    }
  }
  return made;
}

// A row of top_k for each token.
std::vector<int32_t> run(Target<SelectEntriesOp> target, const SelectCase& problem) {
  Rig rig(target.device());
  const int64_t tokens = problem.queries.rows;
  const int64_t stride = round_up(problem.op.top_k, 4);
  int32_t* chosen = rig.in_place("chosen", std::vector(tokens * stride, kUnwritten));
  rig.run(*target.kernel, problem.op,
          {rig.input("queries", problem.queries, rig.activation_dtype(), Spacing::kPadded),
           rig.input("head_weights", problem.weights, DType::kFloat32, Spacing::kPadded),
           rig.input("frequencies", problem.frequencies),
           PagedBatch(problem.runs, false).upload(rig, problem.short_runs),
           {{}, {}, {}, problem.keys.upload(rig, "index_keys")},
           {chosen, DType::kFloat32, tokens, problem.op.top_k, stride}},
          /*replays=*/2);
  std::vector<int32_t> rows;
  for (int64_t index = 0; const int32_t entry : rig.read(chosen)) {
    if (index++ % stride < problem.op.top_k) {
      rows.push_back(entry);
    } else {
      EXPECT_EQ(entry, kUnwritten);
    }
  }
  return rows;
}

std::vector<double> reference_scores(SelectCase& problem, int64_t token) {
  const auto view = [](HostMatrix& matrix) {
    return MatrixView::dense(matrix.values.data(), DType::kFloat32, matrix.rows, matrix.columns);
  };
  return reference::index_scores(
      problem.op,
      {view(problem.queries),
       view(problem.weights),
       problem.frequencies.data(),
       {.token_sequences = problem.sequences.data(), .positions = problem.positions.data()},
       {{}, {}, {}, problem.keys.view()},
       {}},
      token);
}

// No entry that was left out beats one that was chosen by more than `tolerance` of a typical score.
void expect_only_near_ties(std::span<const int32_t> chosen, std::vector<double> scores, double tolerance) {
  ASSERT_TRUE(std::ranges::adjacent_find(chosen, std::greater_equal()) == chosen.end()) << "not ascending";
  ASSERT_GE(chosen.front(), 0);
  ASSERT_LT(chosen.back(), std::ssize(scores));
  const double typical = std::sqrt(std::inner_product(scores.begin(), scores.end(), scores.begin(), 0.0) /
                                   static_cast<double>(scores.size()));
  double worst = INFINITY;
  for (const int32_t entry : chosen) worst = std::min(worst, std::exchange(scores[entry], -INFINITY));
  EXPECT_LE(std::ranges::max(scores), worst + tolerance * typical);
}

class SelectEntries : public KernelTest<SelectEntriesOp> {
 protected:
  void check(SelectCase problem) {
    const SelectEntriesOp& op = problem.op;
    if (!admits(op, problem.queries.rows)) return;
    const std::vector<int32_t> actual = run(target(), problem);
    const std::vector<int32_t> expected = run(reference_target<SelectEntriesOp>(), problem);
    for (int64_t token = 0; token < problem.queries.rows && !HasFailure(); ++token) {
      const auto row = std::span(actual).subspan(token * op.top_k, op.top_k);
      if (std::ranges::equal(row, std::span(expected).subspan(token * op.top_k, op.top_k))) continue;
      SCOPED_TRACE(concat(op.describe(), ", token ", token, " at position ", problem.positions[token]));
      ASSERT_GT(op.shape.visible_entries(problem.positions[token]), op.top_k) << "its row must be left alone";
      // A few of an unrounded query's elements fall on the other side of a bf16 value.
      expect_only_near_ties(row, reference_scores(problem, token),
                            is_quantized(op.shape.format) ? 1e-5 : 1e-3);
    }
  }

  void check_exactly(const SelectCase& problem) {
    if (!admits(problem.op, problem.queries.rows)) return;
    EXPECT_EQ(run(target(), problem), run(reference_target<SelectEntriesOp>(), problem))
        << problem.op.describe();
  }
};

TEST_P(SelectEntries, RaggedBatches) {
  for (const KvFormat format : {kFp8E4m3, kBFloat16})
    check(random_case(op_of(16, 8, format), {{2000, 1}, {5, 1}, {514, 4}, {0, 45}, {121, 18}, {0, 0}}, 3));
}

TEST_P(SelectEntries, EveryNumberOfHeadsAndAnyTopK) {
  for (const auto& [heads, top_k] : {std::pair{16, 1024}, {32, 1}, {48, 129}, {64, 512}}) {
    for (const KvFormat format : {kFp8E4m3, kBFloat16})
      check(random_case(op_of(heads, top_k, format), {seeing(top_k), seeing(top_k + 1), seeing(1100)}));
  }
}

TEST_P(SelectEntries, OneTokenEitherSideOfWhereBlocksShareItAnew) {
  for (const int entries : {128, 129, 3328, 3329, 7001})
    check(random_case(op_of(16, 127), {seeing(entries)}));
}

TEST_P(SelectEntries, AShortLimitOnTheContext) {
  SelectEntriesOp op = op_of(16, 8);
  for (const int context : {32, 300, 1100}) {
    op.max_context = context;
    check(random_case(op, {{context - 2, 2}}));
  }
}

TEST_P(SelectEntries, TiesGoToTheLowerIndex) {
  constexpr int kEntries = 4000;
  for (const int top_k : {8, 1000}) {
    SelectCase problem = random_case(op_of(16, top_k), {{kEntries * kIndexedRatio, 3}});
    for (int entry = 7; entry < kEntries; ++entry)
      problem.copy_key(0, entry, static_cast<int>(random_bits(3, entry) % 7));
    std::ranges::fill(problem.weights.row(1), 0);
    for (float& weight : problem.weights.row(2)) weight = -std::abs(weight);
    check_exactly(problem);
  }
}

TEST_P(SelectEntries, NanRanksFirst) {
  for (const KvFormat format : {kFp8E4m3, kBFloat16}) {
    SelectCase problem = random_case(op_of(16, 4, format), {{1200, 4}});
    const std::vector<float> spoilt(kSize, NAN);
    for (const int entry : {31, 32, 200, 298, 299})
      problem.op.shape.index_row().encode(spoilt, problem.keys.row(0, entry));
    problem.queries.at(1, 300) = NAN;
    problem.weights.at(2, 9) = NAN;
    if (is_quantized(format)) problem.queries.at(3, 7) = INFINITY;
    check_exactly(problem);
  }
}

TEST_P(SelectEntries, ScalesFarFromOne) {
  for (const int exponent : {-90, 90}) {
    SelectCase problem = random_case(op_of(16, 20), {seeing(200)});
    for (float& value : problem.queries.values) value = std::ldexp(value, -exponent);
    for (int entry = 0; entry < 200; ++entry) {
      uint8_t* scales = problem.keys.row(0, entry) + problem.op.shape.index_row().scales_offset();
      for (int block = 0; block < kSize / IndexRow::kBlock; ++block)
        scales[block] = static_cast<uint8_t>(block == entry % 8 ? 1 : scales[block] + exponent);
    }
    check(problem);
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(SelectEntries, SelectEntriesOp);

// Sizes at which a GPU divides the work in other ways.
using LargeSelection = SelectEntries;

TEST_P(LargeSelection, OneTokenOfAMillion) {
  check(random_case(op_of(16, 1024), {{(1 << 20) - 1, 1}}));
  check(random_case(op_of(64, 512), {seeing(32768)}));
  check(random_case(op_of(64, 512, kBFloat16), {seeing(20000)}));
}

TEST_P(LargeSelection, ManyDecodingSequencesOfUnequalLengths) {
  std::vector<SequenceRun> runs(70);
  for (size_t index = 0; index < runs.size(); ++index)
    runs[index] = seeing(static_cast<int>(index * index / 2));
  runs[5] = seeing(60000);
  check(random_case(op_of(16, 512), runs, 70));
}

TEST_P(LargeSelection, PromptsWithABlockForEachToken) {
  check(random_case(op_of(64, 512), {seeing(9000), {1900, 700}}, 1));
  check(random_case(op_of(16, 1024), {{28000, 20}, {0, 1100}}));
}

NYBBLE_TEST_ON_BACKENDS(LargeSelection, SelectEntriesOp, Backend::kCuda);

}  // namespace
}  // namespace nybble::test
