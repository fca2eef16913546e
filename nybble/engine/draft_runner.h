#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "nybble/engine/step_metadata.h"
#include "nybble/program/executor.h"

namespace nybble {

// One drafted token, for tests of a drafter.
struct DraftRecord {
  uint64_t seed = 0;     // of its request
  int64_t position = 0;  // that it would have in the sequence
  int64_t place = 0;     // in its draft
  int32_t token = kNoToken;
  std::vector<float> logits = {};  // the drafter's
};

// Runs a program's drafter after a step's draws, with no wait for the host. The first pass is over the step's
// own rows and batch, with the tokens moved on by one: a row that drew takes its draw. That is right as far
// as the first rejection, and the rows after it are written again before anything reads them. AcceptOp
// describes the later passes.
class DraftRunner {
 public:
  // `draws` is device memory with room for the drafts (see StepLimits::draft_index). It must outlive the
  // runner, as must `device` and `executor`.
  DraftRunner(Device& device, const Executor& executor, StepLimits limits, int64_t page_table_stride,
              int32_t* draws, bool uses_graphs);

  // Queues a download of the latest drafts, and gives what waits for it.
  std::function<std::span<const int32_t>()> download_drafts();
  // These follow the sampler in this order, and a copy must come between them. See AcceptOp for `forced`.
  void accept(const StepView& step, int32_t forced);
  void draft(const StepView& step, bool step_is_graph);

  // For warming up: the graphs that may follow a step's, and those of the passes.
  void capture_for(const StepView& step);
  void capture_passes();

  // While it records, every pass waits for the device.
  void record(bool is_on) { records_drafts_ = is_on; }
  std::vector<DraftRecord> take_records() { return std::exchange(records_, {}); }

 private:
  template <class Element>
  Element* allocate(int64_t count);
  [[nodiscard]] int32_t* drafts_of(int64_t pass) const { return draws_ + limits_.draft_index(0, pass); }
  [[nodiscard]] StepInput later_input(int64_t rows, int64_t pass) const;
  void queue_first_body(const StepInput& input, bool drafts) const;
  void queue_pass(int64_t rows, int64_t pass) const;
  const Graph& first_body_graph(const StepView& step, bool drafts);
  const Graph& pass_graph(int64_t rows, int64_t pass);
  void record_pass(std::span<const DrawnRun> runs, int64_t pass);

  Device* device_;
  const Executor* executor_;
  StepLimits limits_;
  int64_t page_table_stride_;
  int32_t* draws_;
  bool uses_graphs_;

  std::vector<Buffer> buffers_;
  // Each has an element for each of the drafter's rows, and the last three as many for each pass or table.
  int32_t* counting_;  // 0, 1, 2 ... and one more
  int32_t* last_rows_;
  int32_t* positions_;
  SamplingRow* sampling_;
  int32_t* page_tables_;

  Staging staging_;
  int64_t latest_passes_ = 0;
  std::map<std::tuple<int64_t, bool, bool>, Graph>
      first_bodies_;                                     // by tokens, has_drafts, and whether it drafts
  std::map<std::pair<int64_t, int64_t>, Graph> passes_;  // by rows and pass
  bool records_drafts_ = false;
  std::vector<DraftRecord> records_;
};

}  // namespace nybble
