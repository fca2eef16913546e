#pragma once

#include <deque>
#include <map>
#include <vector>

#include "nybble/engine/step_metadata.h"

namespace nybble {

// For measurements. They are called on whichever thread runs the step.
struct StepObservers {
  RoutingObserver routing = {};  // sees every router's logits, which rules out graphs
  std::function<void()> finished = {};
};

struct RunnerOptions {
  StepLimits limits;
  int64_t max_model_len = 0;
  int32_t scratch_page = 0;  // of the KV cache, and no sequence's
  bool use_graphs = true;
};

// Runs steps on a device: uploads, launches, and a download of the sampled ids, none of which waits. A step
// in which every run decodes or verifies is padded to one of a few sizes, and replays that size's graph.
class StepRunner final : public Runner {
 public:
  // `device` and `decoder` must outlive the runner, and the decoder be loaded before the first step.
  StepRunner(Device& device, const Decoder& decoder, const RunnerOptions& options);

  [[nodiscard]] bool overlaps() const override { return acts_as_gpu_; }
  void launch(std::span<const SequenceRun> runs) override;
  StepResult wait() override;

  // These three need that no step is open.
  // Writes [run.tokens, vocabulary] logits to host memory.
  void run_for_logits(SequenceRun run, float* logits);
  // Captures every graph, and launches every planned kernel, which makes the driver load it.
  void warm_up();
  void observe(StepObservers observers) { observers_ = std::move(observers); }

 private:
  // Where the sampler writes, and the way back to the host.
  struct SamplerOutput {
    SamplerOutput(Device& device, int64_t rows);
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

  [[nodiscard]] std::optional<int64_t> graph_size(std::span<const SequenceRun> runs) const;
  // Queues everything up to the logits of the rows that draw.
  StepView queue_model(std::span<const SequenceRun> runs);
  StepView queue_graph(std::span<const SequenceRun> runs, int64_t size);
  StepView upload(std::span<const SequenceRun> runs);
  // Calls visit(first row, logits) for as many of the scored rows at a time as the head takes.
  void for_scored_logits(const StepView& step, const std::function<void(int64_t, const MatrixView&)>& visit);
  void download_rows(const MatrixView& logits, float* target);
  void run_on_scratch_page(int64_t tokens, int64_t longest_run);

  Device* device_;
  const Decoder* decoder_;
  RunnerOptions options_;
  bool acts_as_gpu_;
  StepObservers observers_;
  StepMetadata metadata_;
  SamplerOutput draws_;
  SamplerOutput scored_;
  std::vector<SequenceRun> padded_runs_;
  std::map<int64_t, Graph> graphs_;  // by size
  std::deque<OpenStep> open_steps_;
};

}  // namespace nybble
