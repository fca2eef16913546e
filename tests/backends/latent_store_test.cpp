#include <cmath>
#include <cstring>

#include "tests/backends/conformance.h"
#include "tests/support/host_rows.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

using enum KvFormat;

LatentShape shape_of(int ratio, KvFormat format = kFp8E4m3) {
  return {512, 64, 128, ratio, ratio == kIndexedRatio ? 128 : 0, format};
}

struct HostCache {
  HostRows window;
  HostRows pending;
  HostRows entries;
  HostRows index_keys;

  bool operator==(const HostCache&) const = default;
};

// It has room for what the runs write, and random pending rows before them.
HostCache cache_for(const LatentShape& shape, const std::vector<SequenceRun>& runs) {
  const auto rows = [&](int ratio, int earlier, int row_bytes) {
    std::vector<RowRange> ranges(runs.size());
    std::ranges::transform(runs, ranges.begin(), [&](SequenceRun run) {
      return RowRange{std::max(run.cached - earlier, 0) / ratio, (run.cached + run.tokens) / ratio};
    });
    return HostRows(ranges, ratio == 1 ? kPageTokens : kCompressedPageTokens / ratio, row_bytes);
  };
  HostCache cache;
  cache.window = rows(1, 0, shape.row().bytes());
  if (shape.ratio == 0) return cache;
  cache.pending = rows(1, shape.pending_tokens(), 4 * shape.pending_width());
  cache.entries = rows(shape.ratio, 0, shape.row().bytes());
  if (shape.indexed()) cache.index_keys = rows(shape.ratio, 0, shape.index_row().bytes());
  for (int sequence = 0; sequence < std::ssize(runs); ++sequence) {
    HostMatrix earlier = random_matrix(std::min(runs[sequence].cached, shape.pending_tokens()),
                                       shape.pending_width(), 10 + sequence, 2);
    for (int age = 0; age < earlier.rows; ++age) {
      std::memcpy(cache.pending.row(sequence, runs[sequence].cached - 1 - age), earlier.row(age).data(),
                  earlier.row(age).size_bytes());
    }
  }
  return cache;
}

struct Step {
  std::vector<SequenceRun> runs;
  HostMatrix inputs;  // a token's latent, and then its compressors' inputs, as one product leaves them
  bool is_short = false;
};

// Each token's latent has blocks of several sizes, one of them below the least scale.
Step random_step(const LatentShape& shape, const std::vector<SequenceRun>& runs, uint64_t seed = 1) {
  Step step{runs, random_matrix(PagedBatch(runs, false).tokens(), shape.dimension + shape.pending_width(),
                                seed, 2)};
  for (int64_t token = 0; token < step.inputs.rows; ++token) {
    for (int column = 0; column < shape.dimension; ++column)
      step.inputs.at(token, column) *=
          std::exp2(-3.0F * static_cast<float>((column / LatentRow::kBlock + token) % 8));
  }
  return step;
}

HostCache run(Target<LatentStoreOp> target, const LatentShape& shape, const Step& step, HostCache cache) {
  Rig rig(target.device());
  const auto floats = [&](const std::string& name, int count, float deviation, float mean) {
    return rig.input(name, random_matrix(1, count, name.size(), deviation, mean).values);
  };
  const auto compressor = [&](const std::string& name, int size) {
    return LatentStoreOp::Compressor{
        floats(name + " position_bias", shape.ratio * shape.compressor_width(size), 1, 0),
        floats(name + " norm", size, 0.3F, 1)};
  };
  const MatrixView inputs = rig.input("inputs", step.inputs, DType::kFloat32, Spacing::kPadded);
  const LatentStoreOp::Arguments arguments{
      inputs.slice_columns(0, shape.dimension),
      inputs.slice_columns(shape.dimension, shape.pending_width()),
      floats("frequencies", shape.rotated / 2, 0.3F, 0),
      floats("norm", shape.dimension, 0.3F, 1),
      compressor("entries", shape.dimension),
      compressor("index keys", shape.index_dimension),
      PagedBatch(step.runs, false).upload(rig, step.is_short ? static_cast<int32_t>(step.runs.size()) : 0),
      {cache.window.upload(rig, "window"), cache.pending.upload(rig, "pending"),
       cache.entries.upload(rig, "entries"), cache.index_keys.upload(rig, "index_keys")}};
  rig.run(*target.kernel, LatentStoreOp{shape}, arguments);
  cache.window.download(rig, arguments.cache.window);
  cache.pending.download(rig, arguments.cache.pending);
  cache.entries.download(rig, arguments.cache.entries);
  cache.index_keys.download(rig, arguments.cache.index_keys);
  return cache;
}

// Back ends' sums differ in their last bits, which moves a rare value to the next code, and no further. Apart
// from the rows that the runs write, a row for each `ratio` tokens, the bytes are the same.
template <class Stored>
void expect_same_rows(const Stored& stored, const std::vector<SequenceRun>& runs, int ratio, HostRows actual,
                      HostRows expected) {
  constexpr bool kIsKey = std::is_same_v<Stored, IndexRow>;
  const float relative_step = !is_quantized(stored.format) ? 0x1p-7F : (kIsKey ? 0.5F : 0x1p-3F);
  const float least_step = is_quantized(stored.format) && kIsKey ? 0.5F : 2e-5F;
  std::vector<float> got(stored.dimension);
  std::vector<float> wanted(stored.dimension);
  int64_t values = 0;
  int64_t moved = 0;
  for (int sequence = 0; const auto [cached, tokens] : runs) {
    for (int index = cached / ratio; index < (cached + tokens) / ratio; ++index) {
      stored.decode(actual.row(sequence, index), got);
      stored.decode(expected.row(sequence, index), wanted);
      for (int column = 0; column < stored.dimension; ++column, ++values) {
        if (got[column] == wanted[column] || (std::isnan(got[column]) && std::isnan(wanted[column])))
          continue;
        ++moved;
        ASSERT_NEAR(got[column], wanted[column],
                    std::max(relative_step * std::abs(wanted[column]), least_step))
            << "sequence " << sequence << ", row " << index << " at ratio " << ratio << ", column " << column
            << " of " << stored.dimension;
      }
      std::memcpy(actual.row(sequence, index), expected.row(sequence, index), stored.bytes());
    }
    ++sequence;
  }
  EXPECT_LE(moved, 2 + values / 500);
  EXPECT_TRUE(actual == expected) << "other rows were written";
}

void expect_same_cache(const LatentShape& shape, const std::vector<SequenceRun>& runs,
                       const HostCache& actual, const HostCache& expected) {
  expect_same_rows(shape.row(), runs, 1, actual.window, expected.window);
  EXPECT_TRUE(actual.pending == expected.pending);
  if (shape.ratio > 0) expect_same_rows(shape.row(), runs, shape.ratio, actual.entries, expected.entries);
  if (shape.indexed())
    expect_same_rows(shape.index_row(), runs, shape.ratio, actual.index_keys, expected.index_keys);
}

class LatentStore : public KernelTest<LatentStoreOp> {
 protected:
  void check(const LatentShape& shape, const Step& step, const HostCache& before) {
    if (!admits({shape}, step.inputs.rows)) return;
    SCOPED_TRACE(shape.describe() + ", " + PagedBatch(step.runs, false).describe());
    expect_same_cache(shape, step.runs, run(target(), shape, step, before),
                      run(reference_target<LatentStoreOp>(), shape, step, before));
  }
  void check(const LatentShape& shape, const Step& step) { check(shape, step, cache_for(shape, step.runs)); }
};

TEST_P(LatentStore, RaggedPromptsThatStartAnywhere) {
  for (const KvFormat format : {kFp8E4m3, kBFloat16}) {
    for (const int ratio : {0, 4, 128}) {
      const LatentShape shape = shape_of(ratio, format);
      check(shape, random_step(shape, {{0, 4}, {1, 14}, {126, 133}, {250, 7}, {0, 2}, {0, 0}}));
    }
  }
}

TEST_P(LatentStore, DecodingAndDraftsUpToAMillionTokens) {
  for (const int ratio : {0, 2, 4, 16, 128}) {
    const LatentShape shape = shape_of(ratio);
    Step step = random_step(shape, {{0, 1}, {3, 1}, {7, 1}, {8, 1}, {127, 1}, {125, 6}, {(1 << 20) - 2, 2}});
    step.is_short = true;
    check(shape, step);
    check(shape, random_step(shape, {{255, 1}}));
  }
}

TEST_P(LatentStore, ARunContinuesFromPagesThatTheSameStepFills) {
  const LatentShape shape = shape_of(4);
  const Step step = random_step(shape, {{128, 9}, {0, 130}, {128, 4}});
  HostCache cache = cache_for(shape, step.runs);
  for (const int sequence : {0, 2}) cache.pending.share_prefix(sequence, 1, 128);
  check(shape, step, cache);
}

TEST_P(LatentStore, GatesFarApartAndRowsOfZeros) {
  for (const int ratio : {4, 128}) {
    const LatentShape shape = shape_of(ratio);
    Step step = random_step(shape, {{0, 128}, {0, 8}});
    const int gates = shape.dimension + shape.compressor_width(shape.dimension);
    for (int token = 0; token < 128; ++token) {
      step.inputs.at(token, gates) -= 128;
      step.inputs.at(token, gates + 1) += 128;
      step.inputs.at(token, gates + 2) *= 4096;
      if (token < 100 && token % 4 != 3) step.inputs.at(token, gates + 3) = -INFINITY;
    }
    for (int token = 128; token < 136; ++token) std::ranges::fill(step.inputs.row(token), 0);
    check(shape, step);
  }
}

TEST_P(LatentStore, NanAndInfinityMarkOnlyTheirOwnRows) {
  const LatentShape shape = shape_of(4);
  Step step = random_step(shape, {{0, 24}});
  step.inputs.at(1, 5) = NAN;
  step.inputs.at(2, 500) = INFINITY;
  step.inputs.at(5, shape.dimension + 700) = NAN;
  step.inputs.at(13, shape.dimension + shape.first_index_column() + 3) = -INFINITY;
  check(shape, step);
}

NYBBLE_TEST_AGAINST_REFERENCE(LatentStore, LatentStoreOp);

using LatentStorePieces = KernelTest<LatentStoreOp>;

// After each piece comes a draft that is rejected, and may complete entries that the next piece must replace.
TEST_P(LatentStorePieces, GiveTheBitsOfAWholePromptDespiteRejectedDrafts) {
  constexpr int kTokens = 136;
  constexpr int kDraft = 5;
  for (const int ratio : {4, 128}) {
    const LatentShape shape = shape_of(ratio);
    if (!admits({shape}, kTokens)) continue;
    const Step whole = random_step(shape, {{0, kTokens}});
    const HostCache empty = cache_for(shape, whole.runs);
    HostCache cache = empty;
    for (int first = 0; const int end : {2, 3, 4, 41, 125, 127, 128, kTokens}) {
      Step piece = random_step(shape, {{first, std::min(end + kDraft, kTokens) - first}}, end);
      std::ranges::copy(whole.inputs.select_rows(index_range(first, end - first)).values,
                        piece.inputs.values.begin());
      cache = run(target(), shape, piece, cache);
      first = end;
    }
    EXPECT_TRUE(cache == run(target(), shape, whole, empty)) << shape.describe();
  }
}

NYBBLE_TEST_EVERY_KERNEL(LatentStorePieces, LatentStoreOp);

}  // namespace
}  // namespace nybble::test
