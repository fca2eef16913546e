#include "nybble/bench/fusion.h"

#include <algorithm>

#include "nybble/bench/timing.h"
#include "nybble/core/comma_separated.h"

namespace nybble::bench {
namespace {

// This binds only for calls so small that a real model's would stay in the cache too.
constexpr int64_t kMostCalls = 256;
constexpr int64_t kMostWidth = 1 << 16;
constexpr int64_t kMostActivations = 1 << 28;

void check_options(const FusionOptions& options, const FusionNames& names) {
  require(options.width >= 1 && options.width <= kMostWidth, names.width, " must be from 1 to ", kMostWidth,
          ", not ", options.width);
  require(!options.tokens.empty(), names.tokens, " needs at least one count");
  for (const int64_t tokens : options.tokens) {
    require(tokens >= 1 && tokens <= kMostActivations / options.width, "with ", names.width, " ",
            options.width, ", each of ", names.tokens, " must be from 1 to ",
            kMostActivations / options.width, ", not ", tokens);
  }
  for (const auto& [operation, kernel] : options.kernels) {
    require(std::ranges::count(names.operations, operation) > 0,
            "this benchmark does not run the operation '", operation, "'; it runs ",
            comma_separated(names.operations));
  }
}

// Calls take turns, each on its own weights and activations.
VariantTiming time_variant(Device& device, const std::function<std::unique_ptr<FusionCall>()>& make_call,
                           int64_t& bytes) {
  const Method method = Method::of(device);
  std::vector<std::unique_ptr<FusionCall>> calls;
  calls.push_back(make_call());
  bytes = calls.front()->bytes();
  const int64_t distinct = std::min(ceil_div(method.cold_bytes, bytes), kMostCalls);
  while (std::ssize(calls) < distinct) calls.push_back(make_call());

  const int64_t count = round_up(method.least_calls, distinct);
  const CallTime time = time_calls(device, count, [&] {
    for (int64_t call = 0; call < count; ++call) calls[call % distinct]->run();
  });
  return {calls.back()->kernels(), time.microseconds, time.spread, calls.back()->relative_error()};
}

}  // namespace

FusionResult time_fusion(const FusionOptions& options, const FusionNames& names,
                         const MakeFusionCall& make_call, const TimingProgress& progress) {
  check_options(options, names);
  const std::unique_ptr<Device> device = open_device(options.device);
  FusionResult result{device->description()};
  if (progress) progress(0, std::ssize(options.tokens));
  for (const int64_t tokens : options.tokens) {
    FusionTiming& timing = result.timings.emplace_back(FusionTiming{tokens});
    const PlanOptions plan{tokens, options.kernels};
    timing.fused = time_variant(
        *device, [&] { return make_call(*device, plan, true); }, timing.bytes);
    timing.unfused = time_variant(
        *device, [&] { return make_call(*device, plan, false); }, timing.bytes);
    if (progress) progress(std::ssize(result.timings), std::ssize(options.tokens));
  }
  result.limits = device->measure_limits();
  for (FusionTiming& timing : result.timings) {
    timing.floor_microseconds = 1e6 * static_cast<double>(timing.bytes) / result.limits.copy_bytes_per_second;
  }
  return result;
}

}  // namespace nybble::bench
