// What the leader tells its followers, so that every rank queues the same work.
#pragma once

#include <vector>

#include "nybble/parallel/message.h"
#include "nybble/scheduling/runner.h"

namespace nybble {

// Each is a call of the StepRunner's. Only kForward has more to say: its runs.
enum class StepOrder : uint8_t { kForward, kSample, kScore, kCaptureDrafter, kCapturePasses };

void send_order(Group& group, StepOrder order, std::span<const SequenceRun> runs = {});

class ReceivedOrder {
 public:
  // Waits for the leader's next.
  explicit ReceivedOrder(Group& group);
  ReceivedOrder(const ReceivedOrder&) = delete;
  ReceivedOrder& operator=(const ReceivedOrder&) = delete;

  [[nodiscard]] StepOrder order() const { return order_; }
  [[nodiscard]] std::span<const SequenceRun> runs() const { return runs_; }

 private:
  // What a run points to.
  struct Arrays {
    std::vector<int32_t> tokens;
    std::vector<PageTable> tables;
    std::vector<SamplingRow> draws;
    std::vector<int32_t> scored;
    std::vector<SlotCut> cuts;
  };

  StepOrder order_ = {};
  std::vector<Arrays> arrays_;
  std::vector<SequenceRun> runs_;
};

}  // namespace nybble
