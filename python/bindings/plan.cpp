#include "nybble/engine/plan_report.h"
#include "nybble/plan/presets.h"
#include "python/bindings/bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

nb::list rejected_kernels(const TokenRangePlan& range) {
  nb::list rejected;
  for (const Candidate& candidate : std::span(range.candidates).subspan(1)) {
    nb::dict entry;
    entry["kernel"] = candidate.kernel;
    entry["reasons"] = to_texts(reasons_against(candidate, range));
    rejected.append(entry);
  }
  return rejected;
}

nb::dict planned_operation(const RolePlan& operation, const TokenRangePlan& range,
                           const DeviceDescription& device) {
  const Assessment& assessment = range.chosen().assessment;
  nb::dict entry;
  entry["op"] = operation.plan.operation;
  entry["role"] = operation.role;
  entry["problem"] = operation.plan.problem;
  entry["calls"] = operation.calls;
  entry["tokens"] = std::vector{range.first_tokens, range.last_tokens};
  entry["kernel"] = range.chosen().kernel;
  entry["precision"] = assessment.precision;
  entry["shared_memory_bytes"] = assessment.shared_memory_bytes;
  entry["workspace_bytes"] = assessment.workspace_bytes;
  entry["run_on_hardware"] = run_on_hardware(device);
  entry["rejected"] = rejected_kernels(range);
  return entry;
}

nb::dict plan(const Model& model, const EngineOptions& options) {
  const PlanReport report = without_gil([&] { return plan_model(model, options); });
  nb::list operations;
  for (const RolePlan& operation : report.decoder.operations) {
    for (const TokenRangePlan& range : operation.plan.ranges) {
      operations.append(planned_operation(operation, range, report.device));
    }
  }
  nb::dict result;
  result["architecture"] = to_text(report.architecture);
  result["device"] = to_dict(report.device);
  result["operations"] = operations;
  result["weight_bytes"] = report.decoder.weight_bytes;
  result["checkpoint_bytes"] = report.checkpoint_bytes;
  result["activation_bytes"] = report.decoder.activation_bytes;
  result["kv_bytes_per_token"] = report.decoder.kv_bytes_per_token;
  result["bytes_per_decoded_token"] = report.decoder.bytes_per_decoded_token;
  return result;
}

nb::object why_unavailable(const std::string& device) {
  try {
    without_gil([&] { open_device(device); });
  } catch (const Error& error) {
    return to_text(error.what());
  }
  return nb::none();
}

}  // namespace

nb::dict to_dict(const DeviceDescription& device) {
  nb::list features;
  for (const Feature feature : device.features) features.append(name_of(feature));
  nb::dict result;
  result["name"] = to_text(device.name);
  result["backend"] = name_of(device.backend);
  result["features"] = features;
  result["processors"] = device.processors;
  result["shared_memory_per_block"] = device.shared_memory_per_block;
  result["memory_bytes"] = device.memory_bytes;
  result["bytes_per_second"] = device.bytes_per_second;
  return result;
}

void bind_plan(nb::module_& module) {
  module.def("device_presets", preset_names);
  module.def("why_unavailable", why_unavailable, "device"_a);
  module.def("plan", plan, "model"_a, "options"_a);
}

}  // namespace nybble::python
