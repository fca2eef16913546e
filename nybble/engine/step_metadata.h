#pragma once

#include <span>
#include <utility>
#include <vector>

#include "nybble/engine/transfer.h"
#include "nybble/ops/drafting.h"
#include "nybble/program/operands.h"
#include "nybble/scheduling/runner.h"

namespace nybble {

// Rows of a step that go through the head and the sampler. Pointers are device memory.
struct LogitRows {
  int64_t count = 0;
  const int32_t* rows = nullptr;          // [count] tokens of the step
  const SamplingRow* sampling = nullptr;  // [count]
  bool has_reports = false;
};

// What the model's drafter needs of a step. It is empty if the runs have no DraftOrder.
struct DraftView {
  const int32_t* next_token_ids =
      nullptr;                          // [tokens] in device memory; a negative one is a draw of this step
  std::span<const DrawnRun> runs = {};  // the first `rows` draft, and the others only verify
  const DrawnRun* device_runs = nullptr;
  int32_t rows = 0;
  int32_t passes = 0;
  int32_t pages = 0;  // the most that any row of a page table has
};

// Where a step's description is in device memory.
struct StepView {
  StepInput input;
  LogitRows draws = {};
  LogitRows scored = {};
  DraftView drafting = {};
};

// Sends all that the model must know about a step. The addresses in its StepInput depend only on the
// counts of tokens and runs, so a graph captured for those stays valid.
class StepMetadata {
 public:
  StepMetadata(Device& device, const StateLayout& layout, StepLimits limits, int64_t max_model_len);

  // The last runs may be empty. The result is valid until the next call.
  StepView upload(std::span<const SequenceRun> runs);
  [[nodiscard]] int64_t page_table_stride() const { return row_entries_; }

 private:
  // Host copies, which are members only so that their memory is reused.
  struct Rows {
    std::vector<int32_t> rows;
    std::vector<SamplingRow> sampling;

    void add(int32_t row, const SamplingRow& settings);
    [[nodiscard]] LogitRows on_device(const int32_t* device_rows, const SamplingRow* device_sampling) const;
  };

  // A run, or the part of it between two cuts. To kernels it is a sequence.
  struct Piece {
    const SequenceRun* run;
    int64_t first_position;
    int64_t end_position;
    int64_t first_token;  // counted in the order of the runs
    SlotRow slots;

    // A drafter's later passes write past the run.
    [[nodiscard]] int64_t reach() const { return end_position + std::max(run->tokens_to_draft() - 1, 0); }
  };

  void cut_into_waves(std::span<const SequenceRun> runs);
  void gather_tokens(StepInput& input);
  void gather_logit_rows(std::span<const SequenceRun> runs);
  void gather_drafting(std::span<const SequenceRun> runs, DraftView& view);
  void gather_waves();
  void locate_waves(const int32_t* run_starts, const int32_t* token_sequences, StepInput& input);
  // The first of `pieces` that go together, and the entries of each one's row.
  [[nodiscard]] std::pair<std::span<const Piece>, int64_t> rows_of_one_copy(std::span<const Piece> pieces,
                                                                            int64_t table) const;
  void upload_page_tables(StepView& step);

  Device* device_;
  StateLayout layout_;
  Upload arrays_;
  std::vector<Piece> pieces_;        // wave by wave, which is their order in the step
  std::vector<size_t> wave_starts_;  // [waves + 1], in pieces
  std::vector<int32_t> token_rows_;  // in the order of the runs
  std::vector<int32_t> run_starts_;
  std::vector<int32_t> token_ids_;
  std::vector<int32_t> token_sequences_;
  std::vector<int32_t> positions_;
  std::vector<SlotRow> slots_;
  Rows draws_;
  Rows scored_;
  std::vector<int32_t> next_token_ids_;
  std::vector<DrawnRun> drawn_runs_;
  // Each wave's, counted from its own start. Empty if there is only one.
  std::vector<int32_t> wave_run_starts_;
  std::vector<int32_t> wave_token_sequences_;
  std::vector<SlotWave> waves_;

  int64_t row_entries_;  // of a page table
  int64_t table_entries_;
  Buffer page_tables_;
  Staging page_staging_;
};

}  // namespace nybble
