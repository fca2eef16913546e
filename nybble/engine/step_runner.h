#pragma once

#include <map>
#include <utility>
#include <vector>

#include "nybble/engine/runner.h"
#include "nybble/engine/step_metadata.h"

namespace nybble {

// Runs steps on a device: one upload, the launches, and one download of the sampled ids. A step in which
// every sequence has one token replays a graph, captured when its batch size first occurs.
class StepRunner final : public Runner {
 public:
  // `device` and the loaded `decoder` must outlive the runner.
  StepRunner(Device& device, const Decoder& decoder, StepLimits limits, int64_t max_model_len,
             bool use_graphs);

  void run(std::span<const SequenceRun> runs, std::span<int32_t> next_tokens) override;

  // Writes [run.tokens, vocabulary] logits to host memory.
  void run_for_logits(const SequenceRun& run, float* logits);

  // While there is an observer, steps run without graphs.
  void observe_routing(RoutingObserver observer) { observer_ = std::move(observer); }

 private:
  void queue(const StepView& step);
  void launch(const StepView& step);
  void download_rows(const MatrixView& logits, float* target);

  Device* device_;
  const Decoder* decoder_;
  bool use_graphs_;
  RoutingObserver observer_;
  StepMetadata metadata_;
  Buffer sampled_;                                       // int32 [sequences]
  std::vector<int32_t> host_sampled_;                    // the same, downloaded
  std::map<std::pair<int32_t, int32_t>, Graph> graphs_;  // by batch size and page table stride
};

}  // namespace nybble
