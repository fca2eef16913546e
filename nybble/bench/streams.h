// Runs requests with random prompts on an engine, and measures how they are routed.
#pragma once

#include <functional>

#include "nybble/engine/engine.h"

namespace nybble::bench {

struct Streams {
  int64_t count = 1;
  int64_t context_tokens = 0;
  int64_t decode_steps = 0;
  std::function<void()> while_waiting = {};  // called often, and may throw to stop
  uint64_t first_seed = 0;
};

// The prompts and the draws follow from the seed.
void run_streams(Engine& engine, const Streams& streams, const StepObservers& observers);

// The mean number of distinct routed experts that a layer touches. With generated weights, hidden states can
// collapse so that every token picks the same experts; the figures then fall far below uniform.
struct RoutingHealth {
  double experts_per_step = 0;
  double uniform_experts_per_step = 0;
  int64_t window_tokens = 0;  // consecutive ones of every stream
  double experts_per_window = 0;
  double uniform_experts_per_window = 0;
  double expert_bytes_per_step = 0;  // of all layers, with any shared expert among the routed ones
};

// Over the last steps in which all the streams decode. Empty for a dense model.
std::optional<RoutingHealth> measure_routing(Engine& engine, const Streams& streams);

}  // namespace nybble::bench
