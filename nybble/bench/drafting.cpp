#include "nybble/bench/drafting.h"

#include <chrono>
#include <cmath>
#include <numbers>

namespace nybble::bench {
namespace {

// The chance of each drafted token, after those before it, at which a whole draft gives `length` tokens.
double chance_for(double length, int64_t draft_tokens) {
  constexpr int kHalvings = 30;
  double chance = 0;
  for (int halving = 1; halving <= kHalvings; ++halving) {
    const double larger = chance + std::ldexp(1, -halving);
    double tokens = 1;
    for (int64_t place = 0; place < draft_tokens; ++place) tokens = 1 + larger * tokens;
    if (tokens <= length) chance = larger;
  }
  return chance;
}

// Multiples of the golden ratio spread more evenly than random numbers, so a short run has the right mean.
std::function<int32_t()> forced_acceptance(double length, int64_t draft_tokens) {
  return [=, chance = chance_for(length, draft_tokens), luck = 0.0]() mutable {
    luck = std::fmod(luck + std::numbers::phi, 1);
    int32_t accepted = 0;
    while (accepted < draft_tokens && luck < std::pow(chance, accepted + 1)) ++accepted;
    return accepted;
  };
}

struct Sample {
  std::chrono::steady_clock::time_point time;
  EngineStatistics totals;
};

// Those from the step in which the last prompt can have ended. The last ones have no room for whole drafts.
std::span<const Sample> while_all_decode(std::span<const Sample> samples, const Streams& streams) {
  constexpr int64_t kLastSteps = 2;
  const auto is_full = [&](const Sample& sample) { return sample.totals.running == streams.count; };
  const auto gives_all_a_token = [&](const Sample& before, const Sample& after) {
    return is_full(before) && after.totals.output_tokens - before.totals.output_tokens >= streams.count;
  };
  const auto first = std::ranges::adjacent_find(samples, gives_all_a_token);
  const auto end = std::find_if_not(first, samples.end(), is_full);
  require(end - first > kLastSteps + 2, "too few steps had a draft to time; raise --max-tokens");
  return {first + 1, end - kLastSteps};
}

DraftingTiming summarize(std::span<const Sample> samples, int64_t streams) {
  const EngineStatistics& first = samples.front().totals;
  const EngineStatistics& last = samples.back().totals;
  const double seconds = std::chrono::duration<double>(samples.back().time - samples.front().time).count();
  const auto steps = static_cast<double>(last.steps - first.steps);
  const auto tokens = static_cast<double>(last.output_tokens - first.output_tokens);
  const double runs = steps * static_cast<double>(streams);
  return {.tokens_per_second = tokens / seconds,
          .step_microseconds = 1e6 * seconds / steps,
          .draft_length = static_cast<double>(last.draft_tokens - first.draft_tokens) / runs,
          .acceptance_length = tokens / runs};
}

}  // namespace

void check_acceptance_length(std::optional<double> length, const std::optional<SpeculationOptions>& options) {
  require(!options || options->drafter,
          "prompt lookup finds nothing in random prompts; time its steps with --num-speculative-tokens");
  if (!length) return;
  if (!options) fail("--acceptance-length needs a drafter, from --speculative-config");
  const int64_t most = 1 + options->num_speculative_tokens;
  require(*length >= 1 && *length <= static_cast<double>(most),
          "--acceptance-length counts the model's own token, ", "so it must be from 1 to ", most, ", not ",
          *length);
}

std::vector<DraftingTiming> time_drafting(Engine& engine, const Streams& streams,
                                          const SpeculationOptions& options,
                                          std::optional<double> acceptance_length) {
  std::vector<DraftingTiming> timings;
  for (const bool adaptive : {false, true}) {
    if (adaptive && !options.adaptive) break;
    std::vector<Sample> samples;
    StepObservers observers{.finished = [&] {
      samples.push_back({std::chrono::steady_clock::now(), engine.loop().statistics()});
    }};
    if (acceptance_length)
      observers.forced_acceptance = forced_acceptance(*acceptance_length, options.num_speculative_tokens);
    engine.use_model_drafter(adaptive);
    run_streams(engine, streams, observers);
    engine.use_drafter(nullptr);
    timings.push_back(summarize(while_all_decode(samples, streams), streams.count));
    timings.back().adaptive = adaptive;
  }
  return timings;
}

}  // namespace nybble::bench
