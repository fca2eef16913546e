#include "nybble/engine/fallbacks.h"

#include <filesystem>
#include <iomanip>

#include "nybble/core/comma_separated.h"

namespace nybble {
namespace {

// Estimates are rough, so a smaller loss is not worth a warning.
constexpr double kNotableSlowdown = 1.25;

// This needs no CUDA, which may be what the build lacks.
bool has_nvidia_driver() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

void add_unused_devices(Backend used, std::vector<std::string>& warnings) {
  const auto add = [&](Backend faster, std::string_view name) {
    if (const std::optional<std::string> reason = why_unavailable(name_of(faster))) {
      warnings.push_back(
          concat("the slower ", name_of(used), " device is used instead of ", name, ": ", *reason));
    }
  };
  if (used != Backend::kCuda && has_nvidia_driver()) add(Backend::kCuda, "the GPU");
  if (used == Backend::kReference) add(Backend::kCpu, "the cpu device");
}

// The worst loss to a kernel that the device has, but that declines the problem.
std::optional<std::string> declined_kernel(const RolePlan& operation) {
  // decode_attention gives the same reasons.
  if (operation.role.ends_with("rope_attention") || operation.role.ends_with("draft_attention"))
    return std::nullopt;
  // The only other kernel is for prompts, and prompt_delta_rule tells if that is lost.
  if (operation.role == "decode_delta_rule") return std::nullopt;
  std::optional<std::string> warning;
  double worst = kNotableSlowdown;
  for (const TokenRangePlan& range : operation.plan.ranges) {
    for (const Candidate& other : range.candidates) {
      const Assessment& assessment = other.assessment;
      const double slowdown = range.chosen().assessment.microseconds / assessment.microseconds;
      // A kernel that rounds activations is an option, not something that the plan fell back from.
      if (assessment.refused_by_device || assessment.quantizes_activations || !(slowdown > worst)) continue;
      worst = slowdown;
      warning = concat(operation.role, " (", operation.plan.problem, ") falls back on ",
                       range.chosen().kernel, ", estimated to take ", std::fixed, std::setprecision(1),
                       slowdown, " times as long at ", range.last_tokens, " token(s) as ", other.kernel,
                       ", which ", comma_separated(assessment.reasons));
    }
  }
  return warning;
}

}  // namespace

std::vector<std::string> fallback_warnings(const EngineOptions& options, const DeviceDescription& device,
                                           const ProgramPlan& plan) {
  std::vector<std::string> warnings = device.describe_failures();
  if (options.device == "auto") add_unused_devices(device.backend, warnings);
  if (!device.withheld.empty()) {
    const auto name = [](Feature feature) { return name_of(feature); };
    warnings.push_back(concat("this build cannot use the GPU's ", comma_separated(device.withheld, name),
                              "; ", device.remedy));
  }
  if (device.backend == Backend::kCuda && !device.has(Feature::kBFloat16Mma) &&
      !device.withheld.contains(Feature::kBFloat16Mma)) {
    warnings.push_back(concat(device.name, " has no bf16 tensor cores, so products take a slow fallback in ",
                              "ordinary arithmetic; any GPU from Ampere (sm_80) on avoids it"));
  }
  if (!device.run_on_hardware) {
    warnings.push_back(concat("nybble has not been tested or timed on ", device.name, " with this build"));
  }
  if (!plan.activation_warning.empty()) warnings.push_back(plan.activation_warning);
  if (code_bits(plan.kv_format) == 4) {
    warnings.push_back(concat("the ", name_of(plan.kv_format),
                              " KV cache keeps 4 bits of each value, which costs ",
                              "accuracy; check your results, or use fp8_e4m3"));
  }
  for (const RolePlan& operation : plan.operations) {
    if (options.kernels.contains(operation.plan.operation)) continue;
    if (std::optional<std::string> warning = declined_kernel(operation))
      warnings.push_back(*std::move(warning));
  }
  return warnings;
}

}  // namespace nybble
