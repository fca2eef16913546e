#include "nybble/engine/draft_runner.h"

#include <numeric>

namespace nybble {
namespace {

StepInput shifted(const StepView& step) {
  StepInput input = step.input;
  input.token_ids = step.drafting.next_token_ids;
  return input;
}

}  // namespace

template <class Element>
Element* DraftRunner::allocate(int64_t count) {
  buffers_.push_back(device_->allocate(count * int64_t{sizeof(Element)}, "the drafter's passes"));
  return reinterpret_cast<Element*>(buffers_.back().get());
}

DraftRunner::DraftRunner(Device& device, const Executor& executor, StepLimits limits,
                         int64_t page_table_stride, int32_t* draws, bool uses_graphs)
    : device_(&device),
      executor_(&executor),
      limits_(limits),
      page_table_stride_(page_table_stride),
      draws_(draws),
      uses_graphs_(uses_graphs),
      counting_(allocate<int32_t>(limits.drafter_rows() + 1)),
      last_rows_(allocate<int32_t>(limits.drafter_rows())),
      positions_(allocate<int32_t>(limits.draft_tokens * limits.drafter_rows())),
      sampling_(allocate<SamplingRow>(limits.draft_tokens * limits.drafter_rows())),
      page_tables_(allocate<int32_t>(std::ssize(executor.plan().state.tables()) * limits.drafter_rows() *
                                     page_table_stride)),
      staging_(device, limits.draft_tokens * limits.drafter_rows() * int64_t{sizeof(int32_t)}) {
  std::vector<int32_t> counting(limits.drafter_rows() + 1);
  std::iota(counting.begin(), counting.end(), 0);
  device.upload(counting_, counting.data(), std::ssize(counting) * int64_t{sizeof(int32_t)});
}

std::function<std::span<const int32_t>()> DraftRunner::download_drafts() {
  const auto drafts = staging_.download(drafts_of(0), latest_passes_ * limits_.drafter_rows());
  return [drafts, fence = device_->queue_fence()] {
    fence();
    return drafts;
  };
}

void DraftRunner::accept(const StepView& step, int32_t forced) {
  const DraftView& view = step.drafting;
  if (view.rows == 0 && (forced < 0 || !step.input.has_drafts)) return;
  executor_->accept({.count = static_cast<int32_t>(view.runs.size()),
                     .runs = view.device_runs,
                     .token_ids = step.input.token_ids,
                     .draws = draws_,
                     .forced = forced,
                     .drafting = view.rows,
                     .passes = view.passes,
                     .pass_stride = static_cast<int32_t>(limits_.drafter_rows()),
                     .last_rows = last_rows_,
                     .positions = positions_,
                     .sampling = sampling_,
                     .tables = static_cast<int32_t>(executor_->plan().state.tables().size()),
                     .pages = view.passes > 1 ? view.pages : 0,
                     .row_stride = page_table_stride_,
                     .page_tables = step.input.batch.page_table,
                     .table_stride = step.input.table_stride,
                     .pass_page_tables = page_tables_});
}

void DraftRunner::draft(const StepView& step, bool step_is_graph) {
  const DraftView& view = step.drafting;
  if (step_is_graph) {
    first_body_graph(step, view.rows > 0)();
  } else {
    queue_first_body(shifted(step), view.rows > 0);
  }
  for (int64_t pass = 0; pass < view.passes; ++pass) {
    if (uses_graphs_) {
      pass_graph(view.rows, pass)();
    } else {
      queue_pass(view.rows, pass);
    }
    if (records_drafts_) record_pass(view.runs.first(view.rows), pass);
  }
  if (view.passes > 0) latest_passes_ = view.passes;
}

void DraftRunner::capture_for(const StepView& step) {
  for (const bool drafts : {false, true}) first_body_graph(step, drafts);
}

void DraftRunner::capture_passes() {
  for (int64_t rows = 1; uses_graphs_ && rows <= limits_.drafter_rows(); ++rows) {
    for (int64_t pass = 0; pass < limits_.longest_draft(rows); ++pass) pass_graph(rows, pass);
  }
}

StepInput DraftRunner::later_input(int64_t rows, int64_t pass) const {
  const auto runs = static_cast<int32_t>(rows);
  return {.tokens = rows,
          .token_ids = drafts_of(pass - 1),
          .draws = draws_,
          .batch = {.sequences = runs,
                    .run_starts = counting_,
                    .token_sequences = counting_,
                    .positions = positions_ + pass * limits_.drafter_rows(),
                    .page_table = page_tables_,
                    .page_table_stride = static_cast<int32_t>(page_table_stride_),
                    .short_runs = runs,
                    .short_tokens = runs},
          .table_stride = limits_.drafter_rows() * page_table_stride_,
          .logit_count = rows};
}

void DraftRunner::queue_first_body(const StepInput& input, bool drafts) const {
  executor_->run(Section::kIntake, input);
  executor_->run(drafts ? Section::kDrafterBody : Section::kDrafterState, input);
}

// The first pass's head picks its rows from as many as a step can have, so one graph serves after any step.
void DraftRunner::queue_pass(int64_t rows, int64_t pass) const {
  const auto input_of = [&](int64_t which) {
    return which > 0 ? later_input(rows, which)
                     : StepInput{.tokens = limits_.tokens, .logit_rows = last_rows_, .logit_count = rows};
  };
  const StepInput input = input_of(pass);
  if (pass > 0) {
    executor_->run(Section::kCarry, input_of(pass - 1));
    executor_->run(Section::kDrafterBody, input);
  }
  executor_->run(Section::kDrafterHead, input);
  executor_->sample_drafts(rows, sampling_ + pass * limits_.drafter_rows(), drafts_of(pass));
}

const Graph& DraftRunner::first_body_graph(const StepView& step, bool drafts) {
  Graph& graph = first_bodies_[{step.input.tokens, step.input.has_drafts, drafts}];
  if (!graph)
    graph = device_->capture([this, input = shifted(step), drafts] { queue_first_body(input, drafts); });
  return graph;
}

const Graph& DraftRunner::pass_graph(int64_t rows, int64_t pass) {
  Graph& graph = passes_[{rows, pass}];
  if (!graph) graph = device_->capture([=, this] { queue_pass(rows, pass); });
  return graph;
}

void DraftRunner::record_pass(std::span<const DrawnRun> runs, int64_t pass) {
  const MatrixView logits = executor_->draft_logits(std::ssize(runs));
  for (int64_t row = 0; row < logits.rows; ++row) {
    DraftRecord& record = records_.emplace_back(
        DraftRecord{.seed = runs[row].seed, .place = pass, .logits = std::vector<float>(logits.columns)});
    int32_t position = 0;
    device_->download(&position, positions_ + pass * limits_.drafter_rows() + row, sizeof(position));
    record.position = position + 2;
    device_->download(&record.token, drafts_of(pass) + row, sizeof(record.token));
    device_->download(record.logits.data(), logits.row<float>(row), logits.columns * size_of(logits.dtype));
  }
}

}  // namespace nybble
