#pragma once

#include <deque>
#include <map>
#include <vector>

#include "nybble/engine/adjustment_upload.h"
#include "nybble/engine/draft_runner.h"
#include "nybble/engine/step_metadata.h"
#include "nybble/engine/step_orders.h"
#include "nybble/program/executor.h"

namespace nybble {

// For measurements. They are called on whichever thread runs the step.
struct StepObservers {
  LaunchObserver launch = {};  // sees every launch of the body, which rules out graphs
  std::function<void()> finished = {};
  // How many of the model's drafted tokens pass in the next step that has any, whatever is drawn. The output
  // then means nothing.
  std::function<int32_t()> forced_acceptance = {};
};

struct RunnerOptions {
  StepLimits limits;
  int64_t max_model_len = 0;
  bool use_graphs = true;
};

// Runs steps on a device: uploads, launches, and a download of the sampled ids, none of which waits. A step
// in which every run decodes or verifies is padded to one of a few token counts, and replays that count's
// graph.
class StepRunner final : public Runner {
 public:
  // `device`, `executor` and `group` must outlive the runner, and the executor be loaded before the first
  // step.
  StepRunner(Device& device, const Executor& executor, Group& group, const RunnerOptions& options);

  [[nodiscard]] bool overlaps() const override { return acts_as_gpu_; }
  void forward(std::span<const SequenceRun> runs) override;
  std::span<const int32_t> drafts() override { return await_drafts_(); }
  void sample(std::span<const DrawAdjustment> adjustments) override;
  StepResult wait() override;

  // On a follower: repeats the calls that the leader's runner gets. It ends only by throwing, as the group
  // does.
  void follow();

  // These need that no step is open.
  // Writes [run.tokens, vocabulary] logits to host memory.
  void run_for_logits(SequenceRun run, float* logits);
  // Captures every graph, and launches every planned kernel, which makes the driver load it.
  void warm_up();
  void observe(StepObservers observers);
  // Refuses a program without one.
  DraftRunner& drafter();

 private:
  // Where the sampler writes, and the way back to the host.
  struct SamplerOutput {
    SamplerOutput(Device& device, int64_t rows, int64_t drafts = 0);
    SampledTokens download(const LogitRows& rows);

    Buffer token_buffer;
    Buffer report_buffer;
    int32_t* tokens;
    LogprobReport* reports;
    Staging token_staging;
    Staging report_staging;
  };

  struct OpenStep {
    StepResult result;
    Fence fence;
  };

  void lead(StepOrder order, std::span<const SequenceRun> runs = {});
  [[nodiscard]] std::optional<int64_t> graph_size(std::span<const SequenceRun> runs) const;
  StepView queue_eagerly(std::span<const SequenceRun> runs);
  StepView queue_graph(std::span<const SequenceRun> runs, int64_t size);
  StepView upload(std::span<const SequenceRun> runs);
  // Calls visit(first row, logits) for as many of the scored rows at a time as the head takes.
  void for_scored_logits(const std::function<void(int64_t, const MatrixView&)>& visit);
  void download_rows(const MatrixView& logits, float* target);
  // It writes only to the scratch page and slot.
  SequenceRun padding_run(std::span<const int32_t> tokens);
  void run_padding(int64_t tokens, int64_t longest_run, bool as_drafts = false);

  Device* device_;
  const Executor* executor_;
  Group* group_;
  RunnerOptions options_;
  bool acts_as_gpu_;
  StepObservers observers_;
  StepMetadata metadata_;
  AdjustmentUpload adjustments_;
  StepView step_;  // of the latest forward()
  bool step_is_graph_ = false;
  SamplerOutput draws_;
  SamplerOutput scored_;
  std::optional<DraftRunner> drafter_;
  std::function<std::span<const int32_t>()> await_drafts_;
  std::vector<SequenceRun> padded_runs_;
  std::vector<PageTable> scratch_tables_;
  std::map<std::pair<int64_t, bool>, Graph> graphs_;  // by tokens, and whether some are drafted
  std::deque<OpenStep> open_steps_;
};

}  // namespace nybble
