#include "nybble/bench/offload.h"

#include <chrono>

#include "nybble/bench/profile.h"
#include "nybble/bench/timing.h"

namespace nybble::bench {
namespace {

// Taken once the device has finished all that is queued, so that its parts agree.
struct Reading {
  ExpertTraffic traffic;
  std::chrono::steady_clock::time_point time;

  static Reading of(const Engine& engine) {
    return {engine.executor().expert_traffic(), std::chrono::steady_clock::now()};
  }
};

struct MeanStep {
  double uses = 0;
  double misses = 0;
  double microseconds = 0;
};

MeanStep mean_step(const Reading& first, const Reading& last, int64_t layers) {
  const double steps = std::max(
      1.0, static_cast<double>(last.traffic.calls - first.traffic.calls) / static_cast<double>(layers));
  return {static_cast<double>(last.traffic.uses - first.traffic.uses) / steps,
          static_cast<double>(last.traffic.misses - first.traffic.misses) / steps,
          std::chrono::duration<double, std::micro>(last.time - first.time).count() / steps};
}

// From the first step in which all the streams have a token to the last.
MeanStep time_decoding(Engine& engine, const Streams& streams, int64_t layers) {
  const int64_t step_tokens = engine.executor().plan().step_tokens - streams.count + 1;
  const int64_t first_step = ceil_div(streams.count * streams.context_tokens, step_tokens);
  const int64_t last_step = ceil_div(streams.context_tokens, step_tokens) + streams.decode_steps - 1;
  Reading first;
  Reading last;
  int64_t step = 0;
  run_streams(engine, streams, {.finished = [&] {
                if (++step == first_step) first = last = Reading::of(engine);
                if (step == last_step && step > first_step) last = Reading::of(engine);
              }});
  return mean_step(first, last, layers);
}

double link_bytes_per_second(Device& device) {
  constexpr int64_t kBytes = 128 << 20;
  const Buffer source = device.allocate_staging(kBytes);
  const Buffer target = device.allocate(kBytes, "measuring the link to the host");
  const auto copy = [&] { device.queue_copy({target.get(), source.get(), kBytes}); };
  return 1e6 * kBytes / time_calls(device, 1, copy).microseconds;
}

}  // namespace

std::optional<OffloadTiming> time_offloading(Engine& engine, const Streams& streams) {
  const OffloadPlan& plan = engine.executor().plan().offload;
  if (plan.layers == 0) return std::nullopt;
  const auto expert_bytes = static_cast<double>(plan.expert_bytes);
  const MeanStep decoding = time_decoding(engine, streams, plan.layers);
  if (decoding.uses == 0) return std::nullopt;
  OffloadTiming timing{.hit_rate = 1 - decoding.misses / decoding.uses,
                       .missed_bytes_per_step = decoding.misses * expert_bytes,
                       .link_bytes_per_second = link_bytes_per_second(engine.device())};
  if (streams.count > 1) return timing;

  const Reading before = Reading::of(engine);
  const double repeated = time_repeated_step(engine, streams.context_tokens + 1);
  const Reading after = Reading::of(engine);
  const double misses = decoding.misses - mean_step(before, after, plan.layers).misses;
  if (misses > decoding.misses / 2 && decoding.microseconds > 1.5 * repeated)
    timing.miss_bytes_per_second = 1e6 * misses * expert_bytes / (decoding.microseconds - repeated);
  return timing;
}

}  // namespace nybble::bench
