#include <cmath>
#include <numeric>
#include <random>

#include "tests/backends/conformance.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

constexpr int kDimension = 512;
constexpr auto kFormats = std::to_array({KvFormat::kFp8E4m3, KvFormat::kBFloat16});

LatentAttentionOp op_of(int ratio, int top_k = 0, KvFormat format = KvFormat::kFp8E4m3, int heads = 16) {
  return {{kDimension, 64, 128, ratio, ratio == kIndexedRatio ? 128 : 0, format}, heads, top_k};
}

// Holds only the rows that were asked for. Every other slot is NaN, and so is the page that unused entries of
// the table name.
class SparseRows {
 public:
  SparseRows(LatentRow stored, int page_rows, int64_t sequences, int longest)
      : stored_(stored),
        page_rows_(page_rows),
        stride_(longest / page_rows + 1),
        table_(sequences * stride_),
        bytes_(page_bytes(), kKvNanMark) {}

  // Its blocks differ in size, and so in their scales.
  void fill(int sequence, int index) {
    if (!filled_.emplace(sequence, index).second) return;
    const uint64_t seed = mix_bits(filled_.size() * page_rows_);
    std::vector<float> values = random_matrix(1, stored_.dimension, seed).values;
    for (int column = 0; column < stored_.dimension; ++column)
      values[column] *= 0.5F * static_cast<float>(1 << random_bits(seed, column / LatentRow::kBlock) % 4);
    write(sequence, index, values);
  }

  void write(int sequence, int index, std::span<const float> values) {
    int32_t& page = table_[sequence * stride_ + index / page_rows_];
    if (page == 0) {
      page = static_cast<int32_t>(bytes_.size() / page_bytes());
      bytes_.resize(bytes_.size() + page_bytes(), kKvNanMark);
    }
    stored_.encode(values, &bytes_[page * page_bytes() + index % page_rows_ * stored_.bytes()]);
  }

  PagedRows upload(Rig& rig) const {
    return {reinterpret_cast<std::byte*>(const_cast<uint8_t*>(rig.input("rows", bytes_))),
            rig.input("page table", table_), stride_};
  }

 private:
  [[nodiscard]] int64_t page_bytes() const { return int64_t{page_rows_} * stored_.bytes(); }

  LatentRow stored_;
  int page_rows_;
  int32_t stride_;
  std::vector<int32_t> table_;
  std::vector<uint8_t> bytes_;
  std::set<std::pair<int, int>> filled_;
};

int longest_of(const std::vector<SequenceRun>& runs) {
  int longest = 0;
  for (const SequenceRun& run : runs) longest = std::max(longest, run.cached + run.tokens);
  return longest;
}

// Scores have a deviation of about 2, so a few rows dominate and a missed one shows.
struct LatentCase {
  LatentAttentionOp op;
  PagedBatch batch;
  SparseRows window;
  SparseRows entries;
  HostMatrix queries;
  std::vector<float> sinks;  // large enough to take a good share of the softmax
  std::vector<int32_t> chosen;
  Spacing spacing = Spacing::kDense;

  LatentCase(const LatentAttentionOp& problem, const std::vector<SequenceRun>& runs)
      : op(problem),
        batch(runs, false),
        window(op.shape.row(), kPageTokens, std::ssize(runs), longest_of(runs)),
        entries(op.shape.row(), kCompressedPageTokens / std::max(op.shape.ratio, 1), std::ssize(runs),
                op.shape.visible_entries(longest_of(runs))),
        queries(random_matrix(batch.tokens(), int64_t{op.heads} * op.shape.dimension, 1)),
        sinks(random_matrix(1, op.heads, 2, 3, 3).values) {
    // Each head has a size of its own, which its norm must remove.
    for (size_t index = 0; index < queries.values.size(); ++index)
      queries.values[index] *= std::ldexp(1.0F, static_cast<int>(index / op.shape.dimension % 7) - 3);
    for (int sequence = 0; sequence < std::ssize(runs); ++sequence) {
      for (int token = 0; token < runs[sequence].tokens; ++token)
        add_token(sequence, runs[sequence].cached + token);
    }
  }

 private:
  void add_token(int sequence, int position) {
    for (int earlier = op.shape.first_in_window(position); earlier <= position; ++earlier)
      window.fill(sequence, earlier);
    std::vector<int32_t> taken(op.shape.visible_entries(position));
    std::iota(taken.begin(), taken.end(), 0);
    chosen.resize(chosen.size() + op.top_k, INT32_MAX);  // as if never written
    if (op.selects(position)) {
      const auto first = chosen.end() - op.top_k;
      std::sample(taken.begin(), taken.end(), first, op.top_k, std::mt19937(position));
      taken.assign(first, chosen.end());
    }
    for (const int32_t entry : taken) entries.fill(sequence, entry);
  }
};

HostMatrix run(Target<LatentAttentionOp> target, const LatentCase& problem) {
  Rig rig(target.device());
  const HostMatrix& queries = problem.queries;
  std::vector<float> frequencies(problem.op.shape.rotated / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair)
    frequencies[pair] = std::pow(0.75F, static_cast<float>(pair));
  const LatentAttentionOp::Arguments arguments{
      .queries = rig.input("queries", queries, rig.activation_dtype(), problem.spacing),
      .frequencies = rig.input("frequencies", frequencies),
      .sinks = rig.input("sinks", problem.sinks),
      .batch = problem.batch.upload(rig),
      .cache = {.window = problem.window.upload(rig),
                .entries = problem.op.shape.ratio > 0 ? problem.entries.upload(rig) : PagedRows{}},
      .chosen = MatrixView::dense(const_cast<int32_t*>(rig.input("chosen", problem.chosen)), DType::kFloat32,
                                  queries.rows, problem.op.top_k),
      .output = rig.output("output", queries.rows, queries.columns, rig.activation_dtype(), problem.spacing)};
  rig.run(*target.kernel, problem.op, arguments, 2);
  return rig.read(arguments.output);
}

class LatentAttention : public KernelTest<LatentAttentionOp> {
 protected:
  void expect_agreement(const LatentCase& problem) {
    const HostMatrix& expected =
        shared_result([&] { return run(reference_target<LatentAttentionOp>(), problem); });
    if (!admits(problem.op, problem.batch.tokens())) return;
    SCOPED_TRACE(concat(problem.op.describe(), ", ", problem.batch.describe()));
    EXPECT_TRUE(is_close(run(target(), problem), expected, tolerance(problem.op)));
  }
};

const std::vector<SequenceRun> kMixedStep = {{0, 1}, {0, 9}, {126, 3}, {160, 5}, {700, 1}, {31, 2}, {0, 0}};

TEST_P(LatentAttention, MixedStepsAtEveryRatioAndFormat) {
  for (const KvFormat format : kFormats) {
    for (const int ratio : {0, kIndexedRatio, 128})
      expect_agreement({op_of(ratio, ratio == kIndexedRatio ? 40 : 0, format), kMixedStep});
  }
}

TEST_P(LatentAttention, DecodesEitherSideOfRoundsAndOfTheWindow) {
  for (const int cached : {0, 1, 31, 32, 63, 64, 127, 128}) expect_agreement({op_of(0), {{cached, 1}}});
  for (const int cached : {2, 3, 126, 127, 131}) expect_agreement({op_of(kIndexedRatio, 32), {{cached, 1}}});
}

TEST_P(LatentAttention, DecodesWhereSelectionStarts) {
  expect_agreement({op_of(kIndexedRatio, 512, KvFormat::kFp8E4m3, 64), {{2050, 2}}});
}

TEST_P(LatentAttention, TakesAnyMultipleOf16Heads) {
  for (const int heads : {32, 48, 80, 128})
    expect_agreement({op_of(kIndexedRatio, 8, KvFormat::kFp8E4m3, heads), {{70, 2}, {5, 1}}});
}

TEST_P(LatentAttention, DecodesAfterAMillionTokens) {
  expect_agreement({op_of(128), {{1'048'575, 1}}});
  expect_agreement({op_of(kIndexedRatio, 512, KvFormat::kBFloat16), {{1'048'575, 1}}});
}

// Blocks that stay take several tokens each, with odd and even numbers of rounds.
TEST_P(LatentAttention, ReadsMoreTokensThanThereAreBlocks) {
  expect_agreement({op_of(kIndexedRatio, 24), {{0, 150}, {0, 60}, {90, 70}, {0, 20}}});
}

TEST_P(LatentAttention, LargePromptsOfAllHeads) {
  if (backend() != Backend::kCuda) GTEST_SKIP() << "only a GPU's kernels depend on these sizes";
  expect_agreement({op_of(kIndexedRatio, 512, KvFormat::kFp8E4m3, 64), {{1950, 140}}});
  expect_agreement({op_of(128, 0, KvFormat::kBFloat16, 64), {{0, 420}}});
}

TEST_P(LatentAttention, TakesRowsWithGapsBetweenThem) {
  LatentCase problem(op_of(128), {{255, 3}});
  problem.spacing = Spacing::kPadded;
  expect_agreement(problem);
}

TEST_P(LatentAttention, TakesExtremeSinksAndAQueryOfZeros) {
  LatentCase problem(op_of(0), {{100, 2}});
  problem.sinks[1] = -INFINITY;
  problem.sinks[2] = -200;
  problem.sinks[3] = 200;
  std::fill_n(&problem.queries.at(0, 4 * int64_t{kDimension}), kDimension, 0.0F);
  expect_agreement(problem);
}

TEST_P(LatentAttention, TakesScalesOfAnySize) {
  for (const float size : {1e-5F, 1e6F}) {
    LatentCase problem(op_of(0), {{0, 1}});
    problem.window.write(0, 0, random_matrix(1, kDimension, 3, size).values);
    expect_agreement(problem);
  }
}

TEST_P(LatentAttention, ARowOfNanReachesOnlyTheTokensThatSeeIt) {
  std::vector<float> spoilt(kDimension, 1);
  spoilt[100] = NAN;
  for (const KvFormat format : kFormats) {
    // Position 40 leaves the window at 168, and the second sequence's first entry appears at 127.
    LatentCase problem(op_of(128, 0, format), {{167, 2}, {126, 2}, {39, 2}});
    problem.window.write(0, 40, spoilt);
    problem.entries.write(1, 0, spoilt);
    problem.window.write(2, 40, spoilt);
    if (!admits(problem.op, problem.batch.tokens())) return;
    HostMatrix output = run(target(), problem);
    for (int64_t token = 0; token < output.rows; ++token) {
      const bool sees_it = token == 0 || token == 3 || token == 5;
      EXPECT_EQ(std::ranges::count_if(output.row(token), [](float value) { return std::isnan(value); }),
                sees_it ? output.columns : 0)
          << name_of(format) << ", token " << token;
    }
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(LatentAttention, LatentAttentionOp);

}  // namespace
}  // namespace nybble::test
