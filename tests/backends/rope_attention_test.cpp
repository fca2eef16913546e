// Attention that follows a rope, whether a kernel fuses the two or not.
#include <cmath>

#include "tests/backends/conformance.h"
#include "tests/support/kv_cache.h"
#include "tests/support/paged_batch.h"

namespace nybble::test {
namespace {

struct Results {
  HostMatrix output;
  HostMatrix keys;  // this step's
  HostMatrix values;
};

// The slots that the step will write start as NaN, as do all that are unused.
StoredCache earlier_cache(const AttentionOp& op, const PagedBatch& batch, uint64_t seed, float scale) {
  HostMatrix rows = batch.random_cache(op.heads, seed);
  for (const int64_t row : batch.step_rows(op.heads)) std::fill_n(&rows.at(row, 0), rows.columns, NAN);
  return StoredCache::encode(rows, op.kv_format, scale);
}

Results run(Target<AttentionOp> target, const AttentionOp& op, const PagedBatch& batch) {
  const HeadShape& heads = op.heads;
  const KvScales scales = awkward_scales(op.kv_format);
  // A key that differed in its last bits could take the next code, so quantised keys stay as they are.
  const bool turns = !is_quantized(op.kv_format);
  Rig rig(target.device());
  uint8_t* keys = rig.in_place_bytes("keys", earlier_cache(op, batch, 1, scales.keys).bytes);
  uint8_t* values = rig.in_place_bytes("values", earlier_cache(op, batch, 2, scales.values).bytes);
  const RopeOp::Arguments rope{
      .qkv = rig.in_place("qkv", random_matrix(batch.tokens(), heads.qkv_width(), 3), rig.activation_dtype(),
                          Spacing::kPadded),
      .frequencies = rig.input("frequencies",
                               random_matrix(1, op.rope.value_or(RopeOp{}).pairs(), 4, turns ? 1 : 0).values),
      .query_norm = rig.input("query_norm", random_matrix(1, heads.dimension, 5, 0.5F, 1).values),
      .key_norm =
          turns ? rig.input("key_norm", random_matrix(1, heads.dimension, 6, 0.5F, 1).values) : nullptr,
      .batch = batch.upload(rig),
      .cache = {keys, values, scales}};
  const MatrixView output = rig.output("output", batch.tokens(), heads.query_width(), rig.activation_dtype());
  const float* sinks = rig.input("sinks", random_matrix(1, heads.query_heads, 7).values);
  rig.run(
      *target.kernel, op,
      {rope.qkv.slice_columns(0, heads.first_key_column()), sinks, rope.batch, rope.cache, output, 0, rope});
  const auto written = [&](const uint8_t* cache, float scale) {
    return StoredCache{op.kv_format, heads.dimension, rig.read_bytes(cache)}.decode(scale).select_rows(
        batch.step_rows(heads));
  };
  return {rig.read(output), written(keys, scales.keys), written(values, scales.values)};
}

class RopeAttention : public KernelTest<AttentionOp> {
 protected:
  void expect_agreement(HeadShape heads, SequenceRun step, KvFormat format = KvFormat::kBFloat16,
                        int window = 0, int unrotated = 0) {
    expect_agreement_of_runs(heads, {step}, format, window, unrotated);
  }

  void expect_agreement_of_runs(HeadShape heads, const std::vector<SequenceRun>& runs, KvFormat format,
                                int window, int unrotated) {
    AttentionOp op{heads, 1 / std::sqrt(static_cast<float>(heads.dimension)), window, format};
    op.rope = {.heads = heads, .kv_format = format, .unrotated = unrotated};
    const PagedBatch batch(runs);
    if (batch.tokens() == std::ssize(runs)) op.longest_run = 1;
    const Results& expected = shared_result([&] { return run(reference_target<AttentionOp>(), op, batch); });
    if (!admits(op, batch.tokens())) return;
    SCOPED_TRACE(concat(op.describe(), ", ", batch.describe()));
    const Results actual = run(target(), op, batch);
    EXPECT_TRUE(is_close(actual.output, expected.output, tolerance(op))) << "the output";
    EXPECT_TRUE(is_close(actual.keys, expected.keys, is_quantized(format) ? 0 : kBFloat16Tolerance));
    EXPECT_TRUE(is_close(actual.values, expected.values, 0));
  }
};

TEST_P(RopeAttention, TheNewKeyInAnySlotOfAnyWarpsPage) {
  for (const int cached : {0, 1, 15, 16, 47, 63, 64, 1030, 2047, 2048, 6200}) {
    expect_agreement({4, 1, 64}, {cached, 1});
    expect_agreement({4, 1, 64}, {cached, 1}, KvFormat::kBFloat16, 128);
  }
}

TEST_P(RopeAttention, HeadShapes) {
  for (const HeadShape heads : {HeadShape{4, 4, 32}, {9, 3, 64}, {4, 2, 80}, {32, 4, 128}, {22, 2, 24}}) {
    expect_agreement(heads, {2, 1});
    expect_agreement(heads, {70, 1});
  }
  expect_agreement({4, 2, 64}, {5, 20});
}

TEST_P(RopeAttention, GatedHeadsThatTurnInPart) {
  for (const int cached : {0, 15, 63, 64, 130, 1030, 9300}) {
    expect_agreement({4, 2, 256, true}, {cached, 1}, KvFormat::kBFloat16, 0, 192);
  }
  for (const KvFormat format : kKvFormats) {
    expect_agreement({12, 1, 256, true}, {70, 1}, format, 0, 192);
    expect_agreement({3, 1, 160, true}, {400, 1}, format, 300, 120);
    for (const int unrotated : {0, 48}) expect_agreement({4, 2, 64, true}, {70, 1}, format, 0, unrotated);
  }
}

TEST_P(RopeAttention, EveryQuantizedFormat) {
  for (const KvFormat format : kQuantizedKvFormats) {
    for (const int dimension : {32, 64, 96, 128}) {
      for (const int cached : {0, 5, 31}) expect_agreement({6, 2, dimension}, {cached, 1}, format);
    }
  }
}

TEST_P(RopeAttention, ATokenOfEachOfManySequences) {
  for (const int sequences : {2, 7, 70}) {
    std::vector<SequenceRun> runs;
    for (int index = 0; index < sequences; ++index) runs.push_back({index * 1103 % (2800 / sequences), 1});
    for (const KvFormat format : {KvFormat::kBFloat16, KvFormat::kMxfp8}) {
      expect_agreement_of_runs({8, 4, 128}, runs, format, 0, 0);
      expect_agreement_of_runs({12, 1, 64}, runs, format, 32, 0);
      expect_agreement_of_runs({4, 2, 256, true}, runs, format, 0, 192);
    }
  }
}

// A window this short is not split, so one warp gets five pages: more than it has room for in any format.
TEST_P(RopeAttention, AWarpReusesItsStages) {
  for (const KvFormat format : kKvFormats) {
    for (const int dimension : {64, 128, 256}) expect_agreement({4, 2, dimension}, {300, 1}, format, 256);
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(RopeAttention, AttentionOp);

}  // namespace
}  // namespace nybble::test
