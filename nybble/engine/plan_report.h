// What `nybble plan` shows: the kernels that an engine with the same options would launch.
#pragma once

#include <string>
#include <vector>

#include "nybble/engine/options.h"

namespace nybble {

struct PlanReport {
  std::string architecture;
  DeviceDescription device;
  int64_t checkpoint_bytes = 0;
  DecoderPlan decoder;
};

// Reads no weights. options.device may be a preset.
PlanReport plan_model(Model model, const EngineOptions& options);

// Whether the kernels have been tested on this kind of device. Of GPUs, that is only Hopper.
bool run_on_hardware(const DeviceDescription& device);

// Why a candidate other than the chosen one lost. Never empty.
std::vector<std::string> reasons_against(const Candidate& candidate, const TokenRangePlan& range);

}  // namespace nybble
