#include "nybble/engine/plan_report.h"

#include <iomanip>

namespace nybble {

PlanReport plan_model(Model model, const EngineOptions& options) {
  check_options(options, model);
  PlanReport report{model.architecture, describe_device(options.device), model.checkpoint_bytes};
  report.decoder = Decoder(std::move(model), report.device, decoder_options(options, report.device)).plan();
  return report;
}

bool run_on_hardware(const DeviceDescription& device) {
  return device.backend != Backend::kCuda || device.has(Feature::kWarpgroupMma);
}

std::vector<std::string> reasons_against(const Candidate& candidate, const TokenRangePlan& range) {
  if (!candidate.assessment.reasons.empty()) return candidate.assessment.reasons;
  return {concat(std::fixed, std::setprecision(1), "can run, but is estimated at ",
                 candidate.assessment.microseconds, " us against ", range.chosen().assessment.microseconds,
                 " at ", range.last_tokens, " token(s)")};
}

}  // namespace nybble
