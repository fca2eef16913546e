#include "nybble/engine/step_metadata.h"

#include <gmock/gmock.h>

#include <numeric>

#include "tests/engine/deferring_device.h"

namespace nybble::test {
namespace {

constexpr int64_t kLongest = 1 << 20;

class PageTables : public testing::Test {
 protected:
  // Uploads a step that decodes the last token of each context, and checks every entry that kernels read.
  void upload(const std::vector<int64_t>& contexts) {
    const StateLayout layout(std::vector<StateKind>{Rows{64}, Rows{.row_bytes = 64, .window = 128}});
    StepMetadata metadata(device, layout, {.tokens = 128, .sequences = 128}, kLongest);
    const int32_t token = 0;
    std::vector<std::vector<PageTable>> tables(contexts.size());
    std::vector<SequenceRun> runs;
    for (int32_t first_page = 0; const int64_t context : contexts) {
      std::vector<PageTable>& own = tables[runs.size()];
      own.assign(layout.tables().size(), PageTable(layout.pages_for(context)));
      for (PageTable& table : own) std::iota(table.begin(), table.end(), ++first_page);
      runs.push_back({.tokens = {&token, 1}, .first_position = context - 1, .tables = own});
    }
    const StepInput input = metadata.upload(runs).input;
    device.synchronize();
    for (int64_t run = 0; run < std::ssize(runs); ++run) {
      const int32_t* row = input.batch.page_table + run * input.batch.page_table_stride;
      for (const PageTable& table : tables[run]) {
        EXPECT_TRUE(std::ranges::equal(table, std::span(row, table.size()))) << run;
        row += input.table_stride;
      }
    }
  }

  DeferringDevice device;
};

TEST_F(PageTables, OrdinaryRequestsShareOneCopyOfEachTable) {
  std::vector<int64_t> contexts;
  for (int64_t index = 0; index < 100; ++index) contexts.push_back(1 + index * 997 % 8192);
  upload(contexts);
  EXPECT_EQ(device.copies, 3);  // with the step's other arrays
}

TEST_F(PageTables, ALongRequestDoesNotWidenTheOthers) {
  std::vector<int64_t> contexts(100, 1000);
  contexts[0] = contexts[50] = contexts[99] = kLongest;
  upload(contexts);
  EXPECT_LT(device.copied_bytes, 4 << 20);  // all at the longest would be 50 MiB
}

TEST(StepMetadata, TheLongestPromptAndContextLeaveOutRunsThatDecode) {
  DeferringDevice device;
  const StateLayout layout(std::vector<StateKind>{Rows{64}});
  StepMetadata metadata(device, layout, {.tokens = 128, .sequences = 3}, 4096);
  const std::vector<int32_t> tokens(40);
  const std::vector<PageTable> tables = {PageTable(layout.pages_for(4096))};
  const auto run = [&](int64_t context, size_t count) {
    return SequenceRun{.tokens = std::span(tokens).first(count), .first_position = context, .tables = tables};
  };
  const RaggedBatch batch = metadata.upload(std::vector{run(3000, 1), run(500, 7), run(16, 40)}).input.batch;
  device.synchronize();
  EXPECT_EQ(batch.longest_prompt, 40);
  EXPECT_EQ(batch.longest_prompt_context, 500);
}

}  // namespace
}  // namespace nybble::test
