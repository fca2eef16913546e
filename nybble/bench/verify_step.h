// Times the steps that verify drafted tokens, through the engine's own step loop.
#pragma once

#include "nybble/bench/profile.h"
#include "nybble/bench/streams.h"

namespace nybble::bench {

struct VerifyStepTiming {
  int64_t draft_tokens = 0;
  double microseconds = 0;                // the median, from one draft to the next, so with the host's share
  std::vector<RoleProfile> profile = {};  // if it was asked for
};

// One timing for each of `draft_lengths`, none above the engine's num_speculative_tokens. Drafts are random
// tokens, which share fewer experts than those of a text. The engine is left with no drafter.
std::vector<VerifyStepTiming> time_verify_steps(Engine& engine, const Streams& streams,
                                                std::span<const int64_t> draft_lengths);

// What the engine needs for that, unless some is `given`. Refuses lengths that `decode_steps` leave no room
// to time.
std::optional<SpeculationOptions> speculation_to_time(std::span<const int64_t> draft_lengths,
                                                      int64_t decode_steps,
                                                      const std::optional<SpeculationOptions>& given);

}  // namespace nybble::bench
