#include "nybble/engine/plan_report.h"

#include <algorithm>
#include <array>
#include <iomanip>

#include "nybble/core/byte_size.h"
#include "nybble/engine/checked_device.h"
#include "nybble/engine/fallbacks.h"
#include "nybble/engine/memory_budget.h"
#include "nybble/engine/memory_fit.h"
#include "nybble/engine/step_cost.h"
#include "nybble/plan/presets.h"

namespace nybble {

namespace {

constexpr auto kUsualContexts = std::to_array<int64_t>({1 << 10, 1 << 13, 1 << 15, 1 << 17});

// What a process finds free on an idle device. Of the memory that a card is sold with, the driver keeps some,
// and a process's context takes more with every multiprocessor.
int64_t free_when_idle(const DeviceDescription& device) {
  constexpr int64_t kDriverBytes = 480 << 20;
  constexpr int64_t kBytesForEachProcessor = 4 << 20;
  if (device.backend != Backend::kCuda || device.integrated) return device.memory_bytes;
  return std::max<int64_t>(device.memory_bytes - kDriverBytes - device.processors * kBytesForEachProcessor,
                           0);
}

// Returns the memory that is free there.
int64_t describe_target(const std::string& device, const PlanQuestion& question,
                        const std::function<ProgramPlan(const DeviceDescription&)>& plan,
                        PlanReport& report) {
  const AssumedBuild& assumed = question.build;
  const CudaBuild build = CudaBuild::parse(assumed.cuda, assumed.built_for);
  if (std::optional<DeviceDescription> preset = find_preset(device, build)) {
    report.device = *std::move(preset);
    report.build = build.describe();
  } else {
    require(!assumed.cuda && !assumed.built_for, "cuda and built_for need a GPU preset as the device, not '",
            device, "'; a local device is planned for with the build that is installed");
    report.device = checked_device(describe_device(device), plan);
    if (!question.memory_bytes)
      return question.with_free_memory_only ? open_device(device)->free_memory() : report.device.memory_bytes;
  }
  report.device.memory_bytes = question.memory_bytes.value_or(report.device.memory_bytes);
  return free_when_idle(report.device);
}

ContextEstimate estimate(const PlanReport& report, int64_t tokens) {
  const StateLayout& layout = report.program.state;
  ContextEstimate result{.tokens = tokens, .limit_tokens_per_second = report.limit_tokens_per_second(tokens)};
  // Other pools are sized for all the sequences, so only the first can run out.
  if (tokens <= report.max_model_len) {
    int64_t pages = report.capacity.pages.front();
    int64_t request_pages = layout.pages_for(tokens);
    if (layout.pools_pages()) {
      const auto window_pages = [&](int64_t chunk_tokens) {
        return std::min(layout.pages_for(tokens), layout.window_pages(layout.tables()[1], chunk_tokens));
      };
      // The last to start holds more while it reads its prompt.
      pages += report.capacity.pages[1] - (window_pages(report.step_tokens) - window_pages(0));
      request_pages += window_pages(0);
    }
    result.requests = std::min(report.sequences, pages / request_pages);
  }
  if (report.step_microseconds) {
    const auto cache_bytes = static_cast<double>(layout.row_bytes_read(tokens));
    result.expected_tokens_per_second =
        1e6 / (*report.step_microseconds + roofline_microseconds(report.device, cache_bytes, 0));
  }
  return result;
}

void add_warnings(const EngineOptions& options, PlanReport& report) {
  if (report.memory_note) report.warnings.push_back(*report.memory_note);
  for (std::string& warning : fallback_warnings(options, report.device, report.program)) {
    report.warnings.push_back(std::move(warning));
  }
}

PlanReport plan_outlined(const Outline& outline, const EngineOptions& options, const PlanQuestion& question) {
  require(!question.context_tokens, "context is for the engine, which cannot run ", outline.architecture);
  require(!options.max_model_len, "max_model_len is for the engine, which cannot run ", outline.architecture);
  require(!options.speculative_config, "speculative_config is for the engine, which cannot run ",
          outline.architecture);
  require(!options.offload_experts, "offload_experts is for the engine, which cannot run ",
          outline.architecture);
  check_options(options, 0);
  require(options.kv_cache_dtype == "auto", "kv_cache_dtype is for the engine, which cannot run ",
          outline.architecture);
  PlanReport report{.architecture = outline.architecture, .runs = false};
  const auto plan_for = [&](const DeviceDescription& device) {
    return plan_outline(outline, device, executor_options(options, device));
  };
  const int64_t free_bytes = describe_target(
      options.device, question, [&](const auto& device) { return plan_for(device).planned; }, report);
  OutlinePlan plan = plan_for(report.device);
  report.program = std::move(plan.planned);
  report.unplanned = std::move(plan.unplanned);
  report.warnings = {concat("nybble run does not support ", outline.architecture,
                            "; this plan is of the MoE and linear layers that its config describes")};
  const int64_t usable = usable_bytes(options, free_bytes, report.device);
  if (report.program.weight_bytes > usable) {
    report.fits = false;
    report.memory_note = concat("not enough memory on ", report.device.name, ": the weights need at least ",
                                describe_bytes(report.program.weight_bytes), ", but only ",
                                describe_bytes(usable), " may be used");
  }
  add_warnings(options, report);
  return report;
}

}  // namespace

void PlanReport::set_budget(const MemoryBudget& budget) {
  capacity = budget.capacity;
  sequences = budget.sequences;
  step_tokens = budget.step_tokens;
  max_model_len = budget.max_model_len;
  memory_note = budget.note();
}

double PlanReport::limit_tokens_per_second(int64_t context) const {
  const int64_t bytes = program.bytes_per_decoded_token + program.state.slot_bytes_moved() +
                        program.state.row_bytes_read(context);
  return device.bytes_per_second / static_cast<double>(bytes);
}

int64_t PlanReport::kv_cache_tokens() const {
  return capacity.pages.empty() ? 0 : capacity.pages.front() * program.state.page_tokens();
}

std::vector<ContextEstimate> PlanReport::contexts() const {
  if (context_tokens) return {estimate(*this, *context_tokens)};
  std::vector<ContextEstimate> estimates;
  for (const int64_t tokens : kUsualContexts) {
    if (tokens < max_model_len) estimates.push_back(estimate(*this, tokens));
  }
  if (max_model_len > 0) estimates.push_back(estimate(*this, max_model_len));
  return estimates;
}

PlanReport plan_model(const Model& model, const EngineOptions& options, const PlanQuestion& question) {
  check_options(options, model.max_positions);
  const int64_t context = question.context_tokens.value_or(1);
  require(context >= 1 && context <= model.max_positions, "context must be from 1 to ", model.max_positions,
          ", the model's limit, not ", context);
  PlanReport report{.architecture = model.architecture,
                    .checkpoint_bytes = model.checkpoint_bytes,
                    .warnings = model.warnings,
                    .max_positions = model.max_positions,
                    .context_tokens = question.context_tokens,
                    .ranks = model.shard.ranks};
  const auto plan_for = [&](const DeviceDescription& device) { return plan_program(model, options, device); };
  const int64_t all_free = describe_target(options.device, question, plan_for, report);
  const int64_t free_bytes = free_for_each_rank(all_free, report.ranks, report.device);
  report.free_bytes = free_bytes;
  // The host of a preset, or of a device with other memory, is not known.
  const FreeMemory free = report.build || question.memory_bytes ? FreeMemory{free_bytes}
                                                                : FreeMemory::here(free_bytes, report.ranks);
  const MemoryFit fit = fit_to_memory(model, options, report.device, free);
  const Executor executor(model.program, report.device, executor_options(options, report.device, model, fit));
  report.program = executor.plan();
  if (question.with_speed && report.device.backend == Backend::kCuda)
    report.step_microseconds = model_microseconds(executor, 1);
  try {
    require_host_memory(fit, options);
    report.set_budget(budget_memory(report.program, model.max_positions, options, report.device, free_bytes));
  } catch (const Error& too_little) {
    report.memory_note = too_little.what();
  }
  report.fits = report.max_model_len > 0;
  add_warnings(options, report);
  return report;
}

PlanReport plan_from_configs(const std::string& location, ModelOptions model_options,
                             const EngineOptions& options, const PlanQuestion& question) {
  model_options.generate_weights = true;
  if (const std::optional<Outline> outline = open_outline(location, model_options)) {
    return plan_outlined(*outline, options, question);
  }
  return plan_model(open_model(location, model_options), options, question);
}

std::vector<std::string> reasons_against(const Candidate& candidate, const TokenRangePlan& range) {
  if (!candidate.assessment.reasons.empty()) return candidate.assessment.reasons;
  return {concat(std::fixed, std::setprecision(2), "can run, but is estimated at ",
                 candidate.assessment.microseconds, " us against ", range.chosen().assessment.microseconds,
                 " at ", range.last_tokens, " token(s); choose it by name to run it anyway")};
}

}  // namespace nybble
