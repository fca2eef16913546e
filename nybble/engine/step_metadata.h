#pragma once

#include <span>
#include <vector>

#include "nybble/engine/options.h"
#include "nybble/engine/runner.h"

namespace nybble {

// Where a step's description is in device memory.
struct StepView {
  DecoderInput input;
  int64_t logit_count = 0;
  const int32_t* logit_rows = nullptr;    // [logit_count] tokens of the step that need logits
  const SamplingRow* sampling = nullptr;  // [sequences], one for each run that gets logits

  [[nodiscard]] bool is_decode() const { return input.batch.longest_run == 1; }
};

enum class LogitRows : uint8_t {
  kSampled,  // the last token of each run that is sampled; in a decode step, of every run
  kAll,
};

// Sends all that the device must know about a step in one copy. Addresses depend only on the counts of tokens
// and sequences and on the page table's stride, so a graph captured for those stays valid.
class StepMetadata {
 public:
  StepMetadata(Device& device, StepLimits limits, int64_t max_model_len);

  StepView upload(std::span<const SequenceRun> runs, LogitRows wanted);

 private:
  template <class Element>
  Element* on_host(int64_t offset) {
    return reinterpret_cast<Element*>(staging_.data() + offset);
  }

  template <class Element>
  [[nodiscard]] const Element* on_device(int64_t offset) const {
    return reinterpret_cast<const Element*>(buffer_.get() + offset);
  }

  Device* device_;
  int64_t capacity_;
  Buffer buffer_;
  std::vector<std::byte> staging_;
};

}  // namespace nybble
