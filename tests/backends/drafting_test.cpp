#include <gmock/gmock.h>

#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;

class Accept : public KernelTest<AcceptOp> {
 protected:
  // Two runs that draft and one that does not. They have 1, 0 and 2 right of 2, 0 and 2 drafted tokens. The
  // first's drafts are named by their places among the draws, and one of them has failed.
  AcceptOp::Arguments run(Rig& rig, int32_t forced) {
    const std::vector<DrawnRun> runs = {{0, 10, 0, 2, 2, 0.5F, 7}, {8, 30, 6, 0, 0, 0, 8}, {3, 20, 3, 2, 1}};
    const AcceptOp::Arguments arguments{
        .count = 3,
        .runs = rig.input("runs", runs),
        .token_ids = rig.input("token_ids", std::vector<int32_t>{9, ~7, ~8, 9, 4, 5, 9, 9, 9}),
        .draws = rig.in_place("draws", std::vector<int32_t>{0, 2, 3, 4, 5, 6, 7, kNoToken, 1}),
        .forced = forced,
        .drafting = 2,
        .passes = 2,
        .pass_stride = 3,
        .last_rows = rig.in_place("last_rows", std::vector<int32_t>(2)),
        .positions = rig.in_place("positions", std::vector<int32_t>(6, -1)),
        .sampling = rig.in_place("sampling", std::vector<SamplingRow>(6)),
        .tables = 2,
        .pages = 1,
        .row_stride = 2,
        .page_tables = rig.input("page_tables", std::vector<int32_t>{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}),
        .table_stride = 6,
        .pass_page_tables = rig.in_place("pass_page_tables", std::vector<int32_t>(12))};
    rig.run(*target().kernel, AcceptOp{}, arguments, /*replays=*/0);  // a SamplingRow has padding
    return arguments;
  }
};

TEST_P(Accept, DescribesThePassesFromTheLastRowThatStands) {
  Rig rig(target().device());
  const AcceptOp::Arguments arguments = run(rig, -1);
  EXPECT_THAT(rig.read(arguments.draws), ElementsAre(0, 2, 3, 4, 5, 6, 7, kNoToken, 1));
  EXPECT_THAT(rig.read(arguments.last_rows), ElementsAre(1, 8));
  EXPECT_THAT(rig.read(arguments.positions), ElementsAre(11, 30, -1, 12, 31, -1));
  EXPECT_THAT(rig.read(arguments.pass_page_tables), ElementsAre(5, 0, 1, 0, 0, 0, 11, 0, 7, 0, 0, 0));
  const std::vector<SamplingRow> sampling = rig.read(arguments.sampling);
  EXPECT_EQ(sampling[1].seed, random_bits(8, 32));
  EXPECT_EQ(sampling[3].seed, random_bits(7, 14));
  EXPECT_EQ(sampling[3].temperature, 0.5F);
}

TEST_P(Accept, ForcingChangesTheDrawsEitherWay) {
  Rig none(target().device());
  EXPECT_THAT(none.read(run(none, 0).draws), ElementsAre(1, 2, 3, 3, 5, 6, 7, kNoToken, 1));
  Rig all(target().device());
  EXPECT_THAT(all.read(run(all, 2).draws), ElementsAre(0, 1, 3, 4, 5, 6, 7, kNoToken, 1));
}

NYBBLE_TEST_EVERY_KERNEL(Accept, AcceptOp);

using Gather = KernelTest<GatherOp>;

TEST_P(Gather, CopiesTheChosenRows) {
  for (const int64_t width : {8, 2880, 16384}) {
    for (const bool is_float : {false, true}) {
      Rig rig(target().device());
      const DType dtype = is_float ? DType::kFloat32 : rig.activation_dtype();
      const HostMatrix input = random_matrix(5, width, 1);
      const std::vector<int32_t> rows = {4, 0, 2};
      const GatherOp::Arguments arguments{rig.input("input", input, dtype, Spacing::kPadded),
                                          rig.input("rows", rows), rig.output("output", 3, width, dtype)};
      rig.run(*target().kernel, GatherOp{width}, arguments);
      std::vector<float> expected;
      for (const int32_t row : rows)
        expected.insert(expected.end(), input.values.begin() + row * width,
                        input.values.begin() + (row + 1) * width);
      EXPECT_EQ(rig.read(arguments.output).values, expected) << width;
    }
  }
}

NYBBLE_TEST_EVERY_KERNEL(Gather, GatherOp);

using SampleDrafts = KernelTest<SampleOp>;

TEST_P(SampleDrafts, ATrimmedRowDrawsAsTheWholeOneWouldWithoutTheOtherTokens) {
  constexpr int64_t kRows = 24;
  constexpr int32_t kKept = 2051;
  constexpr int32_t kWhole = 3 * kKept;
  const HostMatrix trimmed = random_matrix(kRows, kKept, 1);
  std::vector<int32_t> ids(kKept);
  for (int32_t index = 0; index < kKept; ++index) ids[index] = 3 * index + index % 3;
  HostMatrix whole(kRows, kWhole, -INFINITY);
  std::vector<SamplingRow> rows;
  for (int64_t row = 0; row < kRows; ++row) {
    rows.push_back({.temperature = static_cast<float>(row % 3),
                    .top_k = row % 2 == 0 ? 0 : 30,
                    .seed = random_bits(1, row)});
    for (int32_t index = 0; index < kKept; ++index)
      whole.values[row * kWhole + ids[index]] = trimmed.values[row * kKept + index];
  }
  const auto draw = [&](const HostMatrix& logits, const std::vector<int32_t>& names) {
    Rig rig(target().device());
    const SampleOp::Arguments arguments{.logits = rig.input("logits", logits, DType::kFloat32),
                                        .rows = rig.input("rows", rows),
                                        .token_ids = rig.in_place("token_ids", std::vector<int32_t>(kRows)),
                                        .ids = rig.input("ids", names)};
    rig.run(*target().kernel, SampleOp{logits.columns}, arguments);
    return rig.read(arguments.token_ids);
  };
  EXPECT_EQ(draw(trimmed, ids), draw(whole, {}));
}

NYBBLE_TEST_EVERY_KERNEL(SampleDrafts, SampleOp);

}  // namespace
}  // namespace nybble::test
