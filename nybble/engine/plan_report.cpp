#include "nybble/engine/plan_report.h"

#include <iomanip>

#include "nybble/engine/memory_budget.h"
#include "nybble/plan/presets.h"

namespace nybble {

namespace {

void describe_target(const std::string& device, const AssumedBuild& assumed, PlanReport& report) {
  const CudaBuild build = CudaBuild::parse(assumed.cuda, assumed.built_for);
  if (std::optional<DeviceDescription> preset = find_preset(device, build)) {
    report.device = *std::move(preset);
    report.build = build.describe();
    return;
  }
  require(!assumed.cuda && !assumed.built_for, "cuda and built_for need a GPU preset as the device, not '",
          device, "'; a local device is planned for with the build that is installed");
  report.device = describe_device(device);
}

}  // namespace

PlanReport plan_model(Model model, const EngineOptions& options, const AssumedBuild& assumed) {
  check_options(options, model.max_positions);
  PlanReport report{.architecture = model.architecture, .checkpoint_bytes = model.checkpoint_bytes};
  describe_target(options.device, assumed, report);
  const int64_t max_positions = model.max_positions;
  report.decoder = Decoder(std::move(model), report.device, decoder_options(options, report.device)).plan();
  try {
    const MemoryBudget budget =
        budget_memory(report.decoder, max_positions, options, report.device, report.device.memory_bytes);
    report.max_model_len = budget.max_model_len;
    report.memory_note = budget.warning;
  } catch (const Error& too_little) {
    report.memory_note = too_little.what();
  }
  return report;
}

bool run_on_hardware(const DeviceDescription& device) {
  return device.backend != Backend::kCuda || device.has(Feature::kWarpgroupMma);
}

std::vector<std::string> reasons_against(const Candidate& candidate, const TokenRangePlan& range) {
  if (!candidate.assessment.reasons.empty()) return candidate.assessment.reasons;
  return {concat(std::fixed, std::setprecision(2), "can run, but is estimated at ",
                 candidate.assessment.microseconds, " us against ", range.chosen().assessment.microseconds,
                 " at ", range.last_tokens, " token(s); choose it by name to run it anyway")};
}

}  // namespace nybble
