#include "nybble/bench/decode.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "nybble/bench/statistics.h"
#include "nybble/program/fusion.h"

namespace nybble::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kRoutingSteps = 32;
constexpr int64_t kOffloadSteps = 64;
constexpr int64_t kMostStreams = 1024;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// The most steps that the first stream decodes while the others' prompts are read.
int64_t head_start(const DecodeResult& result, StepLimits limits) {
  return ceil_div((result.streams - 1) * result.context_tokens, limits.shared_tokens() - result.streams + 1);
}

// Times the steps from the last stream's first token on.
void timed_pass(Engine& engine, const Streams& streams, DecodeResult& result) {
  engine.warm_up();
  std::vector<double> ends;  // of each step, in seconds
  int64_t steps_together = 0;
  const Clock::time_point start = Clock::now();
  run_streams(engine, streams, {.finished = [&] {
                ends.push_back(seconds_since(start));
                steps_together += engine.loop().statistics().running == streams.count ? 1 : 0;
              }});
  require(steps_together >= result.output_tokens && engine.loop().statistics().preemptions == 0,
          "the state of ", streams.count,
          " streams does not fit in memory at once; use fewer, or a shorter context");
  const std::span<const double> token_times = std::span(ends).last(streams.decode_steps + 1);
  result.prefill_tokens_per_second =
      static_cast<double>(streams.count * result.context_tokens) / token_times.front();
  std::vector<double> steps(result.output_tokens);
  for (size_t step = 0; step < steps.size(); ++step) {
    steps[step] = 1e6 * (token_times[step + 1] - token_times[step]);
  }
  result.step_microseconds = quantile(steps, 0.5);
  result.tokens_per_second = 1e6 * static_cast<double>(streams.count) / result.step_microseconds;
  result.spread = (quantile(steps, 0.9) - quantile(steps, 0.1)) / result.step_microseconds;
}

int64_t middle_context(const DecodeResult& result) {
  return result.context_tokens + 1 + result.output_tokens / 2;
}

void measure_floor(Engine& engine, int64_t context, DecodeResult& result) {
  const ProgramPlan& plan = engine.executor().plan();
  result.limits = engine.device().measure_limits();
  result.weight_bytes = plan.weight_bytes;
  int64_t step_bytes = result.streams * (plan.state.row_bytes_read(context) + plan.state.slot_bytes_moved());
  for (const RolePlan& operation : plan.operations)
    step_bytes += operation.role == "experts" ? 0 : operation.bytes_per_decoded_token;
  if (result.routing) step_bytes += std::llround(result.routing->expert_bytes_per_step);
  result.bytes_per_token = step_bytes / result.streams;
  result.floor_microseconds = 1e6 * static_cast<double>(step_bytes) / result.limits.bytes_per_second;
  result.limit_tokens_per_second = 1e6 * static_cast<double>(result.streams) / result.floor_microseconds;
}

}  // namespace

DecodeResult benchmark_decode(Model model, const DecodeOptions& options, const Progress& progress,
                              const std::function<void()>& while_waiting) {
  DecodeResult result{.device = open_device(options.engine.device)->description(),
                      .architecture = model.architecture,
                      .streams = options.streams,
                      .context_tokens = options.context_tokens,
                      .checkpoint_bytes = model.checkpoint_bytes};
  result.output_tokens = options.output_tokens.value_or(result.device.backend == Backend::kCuda ? 256 : 16);
  check_options(options.engine, model.max_positions);
  check_acceptance_length(options.acceptance_length, options.engine.speculative_config);
  const int64_t limit = options.engine.max_model_len.value_or(model.max_positions);
  require(result.context_tokens >= 1, "the context must be at least 1 token, not ", result.context_tokens);
  require(result.output_tokens >= 1, "the steps to time (--max-tokens) must be at least 1, not ",
          result.output_tokens);
  require(result.streams >= 1 && result.streams <= kMostStreams, "the streams must be from 1 to ",
          kMostStreams, ", not ", result.streams);
  require(result.streams == 1 || (!options.profile && options.draft_lengths.empty()),
          "--profile and --num-speculative-tokens time one stream, not ", result.streams);
  require(result.output_tokens < limit - result.context_tokens, result.context_tokens,
          " tokens of context and ", result.output_tokens, " of output must together be fewer than ",
          "the model's context length, ", limit);

  EngineOptions engine_options = options.engine;
  engine_options.max_num_seqs = std::max(engine_options.max_num_seqs, result.streams);
  if (const int64_t least = 2 * result.streams - 1;
      step_limits(engine_options, result.device).shared_tokens() < least)
    engine_options.max_num_batched_tokens = least;
  const int64_t lead = head_start(result, step_limits(engine_options, result.device));
  // With drafts, it takes more tokens to make as many steps.
  const auto most_tokens =
      std::llround(static_cast<double>(lead + result.output_tokens) * options.acceptance_length.value_or(1));
  const int64_t length = result.context_tokens + most_tokens + 1;
  require(length <= limit, "the first of ", result.streams, " streams would reach ", length,
          " tokens, which is more than the model's context length, ", limit);
  if (!engine_options.max_model_len) engine_options.max_model_len = length;
  const std::optional<SpeculationOptions>& drafter = options.engine.speculative_config;
  engine_options.speculative_config =
      speculation_to_time(options.draft_lengths, result.output_tokens, drafter);
  if (options.mhc_apart) keep_mhc_apart(model.program);
  const Clock::time_point start = Clock::now();
  Engine engine(std::move(model), engine_options, progress);
  result.load_seconds = seconds_since(start);
  result.warnings = engine.warnings();
  engine.use_drafter(nullptr);

  // This also warms the device for the timed pass, which draws the same tokens. But a cache of experts would
  // still hold what those chose, so there each pass has its own.
  uint64_t seed = 0;
  const auto streams_for = [&](int64_t steps) {
    const uint64_t next_seed = seed + (engine.executor().plan().offload.layers > 0 ? result.streams : 0);
    return Streams{result.streams, result.context_tokens, lead + steps, while_waiting,
                   std::exchange(seed, next_seed)};
  };
  result.routing = measure_routing(engine, streams_for(std::min(kRoutingSteps, result.output_tokens)));
  timed_pass(engine, streams_for(result.output_tokens), result);
  result.verify_steps = time_verify_steps(engine, streams_for(result.output_tokens), options.draft_lengths);
  if (drafter)
    result.drafting =
        time_drafting(engine, streams_for(most_tokens - lead), *drafter, options.acceptance_length);
  result.offload = time_offloading(engine, streams_for(std::min(kOffloadSteps, result.output_tokens)));
  measure_floor(engine, middle_context(result) + lead / 2, result);
  if (!options.profile) return result;
  result.profile = profile_step(engine, middle_context(result));
  for (VerifyStepTiming& step : result.verify_steps)
    step.profile = profile_step(engine, middle_context(result), step.draft_tokens);
  return result;
}

}  // namespace nybble::bench
