// Times a whole model decoding, through the engine's own step loop.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "nybble/bench/drafting.h"
#include "nybble/bench/offload.h"
#include "nybble/bench/profile.h"
#include "nybble/bench/streams.h"
#include "nybble/bench/verify_step.h"

namespace nybble::bench {

struct DecodeOptions {
  EngineOptions engine = {};
  int64_t context_tokens = 1024;
  std::optional<int64_t> output_tokens = {};  // timed steps; the default depends on the device
  bool profile = false;
  std::vector<int64_t> draft_lengths = {};  // of verify steps, to time as well
  int64_t streams = 1;                      // that decode at once, each after its own context
  bool mhc_apart = false;  // mHC's post and pre are left unfused, and all else as the engine's options say
  std::optional<double> acceptance_length = {};  // see time_drafting()
};

struct DecodeResult {
  DeviceDescription device;
  std::string architecture;
  int64_t streams = 1;
  int64_t context_tokens = 0;
  int64_t output_tokens = 0;
  double load_seconds = 0;
  double prefill_tokens_per_second = 0;
  double tokens_per_second = 0;  // of all streams, from the median step, by the wall clock
  double step_microseconds = 0;  // the median
  double spread = 0;             // (90th percentile step - 10th) / median
  MeasuredLimits limits;
  int64_t bytes_per_token = 0;  // of weights and state, read or written: the middle step's over its tokens
  double floor_microseconds = 0;
  double limit_tokens_per_second = 0;
  int64_t weight_bytes = 0;  // on the device
  int64_t checkpoint_bytes = 0;
  std::optional<RoutingHealth> routing;  // empty for a dense model
  std::optional<OffloadTiming> offload;
  std::vector<std::string> warnings;  // the engine's
  std::vector<RoleProfile> profile;   // if it was asked for
  std::vector<VerifyStepTiming> verify_steps;
  std::vector<DraftingTiming> drafting;  // with a drafter, which the figures above leave idle
};

// `progress` counts bytes loaded. `while_waiting` is called often, and may throw to stop.
DecodeResult benchmark_decode(Model model, const DecodeOptions& options, const Progress& progress = {},
                              const std::function<void()>& while_waiting = {});

}  // namespace nybble::bench
