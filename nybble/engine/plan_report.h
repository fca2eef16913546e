// What `nybble plan` shows: the kernels that an engine with the same options would launch.
#pragma once

#include <string>
#include <vector>

#include "nybble/engine/options.h"

namespace nybble {

// For a preset: the CUDA toolkit and the architectures, as CudaBuild::parse() takes them.
struct AssumedBuild {
  std::optional<std::string> cuda = {};
  std::optional<std::string> built_for = {};
};

struct PlanReport {
  std::string architecture;
  DeviceDescription device;
  std::optional<std::string> build = {};  // that was assumed, for a preset
  int64_t checkpoint_bytes = 0;
  DecoderPlan decoder = {};
  // With all of the device's memory free. The length is 0 if the model does not fit.
  int64_t max_model_len = 0;
  std::optional<std::string> memory_note = {};  // why it does not fit, or why the length is cut

  // One stream's, if nothing but reading the weights took time.
  [[nodiscard]] double limit_tokens_per_second() const {
    return device.bytes_per_second / static_cast<double>(decoder.bytes_per_decoded_token);
  }
};

// Reads no weights. options.device may be a preset.
PlanReport plan_model(Model model, const EngineOptions& options, const AssumedBuild& assumed = {});

// Whether the kernels have been tested on this kind of device. Of GPUs, that is only Hopper, with its own
// code.
bool run_on_hardware(const DeviceDescription& device);

// Why a candidate other than the chosen one lost. Never empty.
std::vector<std::string> reasons_against(const Candidate& candidate, const TokenRangePlan& range);

}  // namespace nybble
