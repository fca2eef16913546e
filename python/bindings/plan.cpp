#include <nanobind/stl/filesystem.h>

#include "nybble/engine/plan_report.h"
#include "nybble/parallel/link.h"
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
  entry["run_on_hardware"] = device.run_on_hardware;
  entry["rejected"] = rejected_kernels(range);
  return entry;
}

nb::list unplanned_parts(const std::vector<UnplannedPart>& parts) {
  nb::list list;
  for (const UnplannedPart& part : parts) {
    nb::dict entry;
    entry["op"] = part.operation;
    entry["role"] = part.role;
    entry["problem"] = part.problem;
    entry["reason"] = to_text(part.reason);
    list.append(entry);
  }
  return list;
}

nb::dict capacity(const PlanReport& report) {
  nb::list contexts;
  for (const ContextEstimate& context : report.contexts()) {
    nb::dict entry;
    entry["tokens"] = context.tokens;
    entry["requests"] = context.requests;
    entry["expected_tokens_per_second"] = context.expected_tokens_per_second;
    entry["limit_tokens_per_second"] = context.limit_tokens_per_second;
    contexts.append(entry);
  }
  nb::dict result;
  result["free_bytes"] = report.free_bytes;
  result["max_model_len"] = report.max_model_len;
  result["kv_cache_tokens"] = report.kv_cache_tokens();
  result["max_num_seqs"] = report.sequences;
  result["memory_note"] = report.memory_note;
  result["contexts"] = contexts;
  return result;
}

Typed<"nybble._reports.Plan"> plan(const std::filesystem::path& location, const EngineOptions& options,
                                   const OptionalText& cuda, const OptionalText& built_for,
                                   const std::optional<Integer>& memory_bytes, bool with_free_memory_only,
                                   bool with_speed, const std::optional<Integer>& context, int64_t rank,
                                   const nb::kwargs& given) {
  ModelOptions model_options = to_model_options(given);
  model_options.rank = rank;
  const PlanQuestion question{
      {cuda, built_for}, unwrap(memory_bytes), with_free_memory_only, with_speed, unwrap(context)};
  return to_dict(
      without_gil([&] { return plan_from_configs(location.string(), model_options, options, question); }));
}

Typed<"str | None"> why_not(const std::string& device) {
  return to_optional_text(without_gil([&] { return why_unavailable(device); }));
}

nb::dict offload(const OffloadPlan& plan) {
  nb::dict result;
  result["layers"] = plan.layers;
  result["experts"] = plan.layers * plan.experts_per_layer;
  result["cached_experts"] = plan.cached_experts;
  result["host_bytes"] = plan.host_bytes();
  return result;
}

}  // namespace

Typed<"nybble._reports.Plan"> to_dict(const PlanReport& report) {
  const auto if_it_runs = [&](int64_t value) { return report.runs ? std::optional(value) : std::nullopt; };
  nb::list operations;
  for (const RolePlan& operation : report.program.operations) {
    for (const TokenRangePlan& range : operation.plan.ranges) {
      operations.append(planned_operation(operation, range, report.device));
    }
  }
  nb::dict result;
  result["architecture"] = to_text(report.architecture);
  result["device"] = to_dict(report.device);
  result["build"] = report.build;
  result["tensor_parallel_size"] = report.ranks;
  result["link"] =
      report.ranks > 1 ? std::optional(Link::between(report.device, report.ranks).describe()) : std::nullopt;
  result["ranks"] = nb::list();
  result["runs"] = report.runs;
  result["operations"] = operations;
  result["unplanned"] = unplanned_parts(report.unplanned);
  result["weight_bytes"] = report.program.weight_bytes;
  result["checkpoint_bytes"] = if_it_runs(report.checkpoint_bytes);
  result["activation_bytes"] = if_it_runs(report.program.activation_bytes);
  result["offload"] =
      report.program.offload.layers > 0 ? nb::object(offload(report.program.offload)) : nb::none();
  result["kv_cache_dtype"] = report.runs ? std::optional(name_of(report.program.kv_format)) : std::nullopt;
  result["kv_bytes_per_token"] = if_it_runs(report.program.state.bytes_per_token());
  result["kv_bytes_per_sequence"] = if_it_runs(report.program.state.bytes_per_sequence());
  result["recurrent_bytes_per_sequence"] = if_it_runs(report.program.state.slot_bytes());
  result["bytes_per_decoded_token"] = report.program.bytes_per_decoded_token;
  result["fits"] = report.fits;
  result["max_model_len"] = if_it_runs(report.max_model_len);
  result["max_position_embeddings"] = if_it_runs(report.max_positions);
  result["memory_note"] = report.memory_note;
  result["capacity"] = report.runs ? nb::object(capacity(report)) : nb::none();
  result["limit_tokens_per_second"] = report.limit_tokens_per_second();
  result["warnings"] = to_texts(report.warnings);
  return result;
}

Typed<"nybble._reports.DeviceReport"> to_dict(const DeviceDescription& device) {
  const auto names = [](const std::set<Feature>& features) {
    nb::list list;
    for (const Feature feature : features) list.append(name_of(feature));
    return list;
  };
  nb::dict result;
  result["name"] = to_text(device.name);
  result["backend"] = name_of(device.backend);
  result["compute_capability"] = device.compute_capability;
  result["features"] = names(device.features);
  result["withheld"] = names(device.withheld);
  result["remedy"] = device.remedy;
  result["run_on_hardware"] = device.run_on_hardware;
  result["processors"] = device.processors;
  result["shared_memory_per_block"] = device.shared_memory_per_block;
  result["memory_bytes"] = device.memory_bytes;
  result["bytes_per_second"] = device.bytes_per_second;
  return result;
}

void bind_plan(nb::module_& module) {
  module.def("device_presets", preset_names,
             "GPUs that `plan` accepts as a device without their being present.");
  module.def(
      "describe_device",
      [](const std::string& device) { return to_dict(without_gil([&] { return describe_device(device); })); },
      "device"_a, "Of a local device or a preset.");
  module.def("why_unavailable", why_not, "device"_a,
             "None if the device can run on this machine; otherwise the reason.");
  module.def(
      "plan", plan, "location"_a, "options"_a, nb::kw_only(), "cuda"_a = nb::none(),
      "built_for"_a = nb::none(), "memory_bytes"_a = nb::none(), "with_free_memory_only"_a = false,
      "with_speed"_a = false, "context"_a = nb::none(), "rank"_a = 0, "model_options"_a,
      nb::sig("def plan(location: str | os.PathLike[str], options: EngineOptions, *, "
              "cuda: str | None = None, built_for: str | None = None, memory_bytes: int | None = None, "
              "with_free_memory_only: bool = False, with_speed: bool = False, context: int | None = None, "
              "rank: int = 0, **model_options: object) "
              "-> nybble._reports.Plan"),
      "What an `Engine` would launch, from the config files or a built-in config.");
}

}  // namespace nybble::python
