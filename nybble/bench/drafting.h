// Times decoding with the model's own drafter, through the engine's own step loop.
#pragma once

#include <optional>

#include "nybble/bench/streams.h"

namespace nybble::bench {

// Means over the steps in which every stream decodes.
struct DraftingTiming {
  bool adaptive = false;
  double tokens_per_second = 0;  // of all streams
  double step_microseconds = 0;
  double draft_length = 0;       // of each stream in a step
  double acceptance_length = 0;  // likewise: the tokens that it gives, with the model's own
};

// Refuses a length that drafts of `options` cannot have, and any without a drafter of the model's own.
void check_acceptance_length(std::optional<double> length, const std::optional<SpeculationOptions>& options);

// First with every draft as long as it may be, and then adaptive if `options` are. With `acceptance_length`,
// each drafted token passes by a chance that gives whole drafts that many tokens a step, whatever it is. Each
// stream generates streams.decode_steps tokens. The engine is left with no drafter.
std::vector<DraftingTiming> time_drafting(Engine& engine, const Streams& streams,
                                          const SpeculationOptions& options,
                                          std::optional<double> acceptance_length);

}  // namespace nybble::bench
