#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "nybble/ops/sample.h"

namespace nybble {

// One sequence's share of a step: tokens at consecutive positions.
struct SequenceRun {
  std::span<const int32_t> tokens;
  int64_t first_position = 0;
  std::span<const int32_t> pages;            // the sequence's KV pages, at least as far as the run's end
  std::optional<SamplingRow> sampling = {};  // how to draw the next token; empty in the middle of a prompt

  [[nodiscard]] int64_t end_position() const { return first_position + std::ssize(tokens); }
};

// All that the scheduler knows of a model and its device.
class Runner {
 public:
  virtual ~Runner() = default;

  // Writes the drawn token of runs[i] to next_tokens[i], if that run asks for one.
  virtual void run(std::span<const SequenceRun> runs, std::span<int32_t> next_tokens) = 0;
};

}  // namespace nybble
