#include "nybble/engine/engine.h"

#include <unistd.h>

#include <algorithm>

#include "nybble/core/byte_size.h"
#include "nybble/engine/checked_device.h"
#include "nybble/engine/fallbacks.h"
#include "nybble/engine/step_cost.h"

namespace nybble {
namespace {

constexpr int64_t kMostLogitBytes = int64_t{16} << 30;

std::unique_ptr<Device> check_and_open(const EngineOptions& options, const Model& model) {
  check_options(options, model.max_positions);
  return open_device(options.device);
}

StepLimits within_budget(StepLimits limits, const MemoryBudget& budget) {
  limits.tokens = budget.step_tokens;
  limits.sequences = budget.sequences;
  return limits;
}

}  // namespace

Engine::Engine(Model model, const EngineOptions& options, const Progress& progress)
    : Engine(check_and_open(options, model), std::move(model), options, progress) {}

Engine::Engine(std::unique_ptr<Device> device, Model&& model, const EngineOptions& options,
               const Progress& progress)
    : device_(std::move(device)),
      description_(checked_device(
          device_->description(),
          [&](const DeviceDescription& candidate) { return plan_program(model, options, candidate); })),
      model_report_{.architecture = model.architecture,
                    .checkpoint_bytes = model.checkpoint_bytes,
                    .warnings = model.warnings,
                    .max_positions = model.max_positions},
      rules_{.vocabulary = model.vocabulary, .end_tokens = model.end_tokens},
      executor_(std::move(model.program), description_, executor_options(options, description_, model)),
      budget_(budget_memory(executor_.plan(), model.max_positions, options, description_,
                            device_->free_memory())),
      limits_(within_budget(step_limits(options, description_), budget_)),
      pools_(executor_.plan().state, budget_.capacity),
      scheduler_({limits_, rules_.vocabulary, options.enable_prefix_caching, rules_.end_tokens,
                  budget_.max_model_len},
                 pools_),
      runner_(
          *device_, executor_,
          {.limits = limits_, .max_model_len = budget_.max_model_len, .use_graphs = !options.enforce_eager}),
      warnings_(fallback_warnings(options, description_, executor_.plan())),
      process_(getpid()) {
  warnings_.insert(warnings_.end(), budget_.warnings.begin(), budget_.warnings.end());
  rules_.max_model_len = budget_.max_model_len;
  executor_.load(*device_, budget_.capacity, model.release, progress);
  if (executor_.has_drafter()) {
    scheduler_.use_model_drafter(
        draft_policy(options.speculative_config.value_or(SpeculationOptions{}).adaptive));
  } else {
    scheduler_.use_drafter(make_drafter(options));
  }
  loop_ = std::make_unique<EngineLoop>(scheduler_, runner_);
}

// A forked child has no thread to stop, and would wait for it for ever.
Engine::~Engine() {
  if (is_forked()) std::ignore = loop_.release();
}

EngineLoop& Engine::loop() const {
  require(!is_forked(),
          "a model cannot be used after a fork: load it in the child, or start that with 'spawn'");
  return *loop_;
}

bool Engine::is_forked() const { return getpid() != process_; }

void Engine::cancel(RequestId request) {
  if (!is_forked()) loop_->cancel(request);
}

void Engine::stop() {
  if (!is_forked()) loop_->stop();
}

std::vector<RequestId> Engine::add_requests(std::span<const Prompt> prompts) {
  std::vector<Request> requests;
  for (const Prompt& prompt : prompts)
    requests.push_back(rules_.make_request(prompt.token_ids, prompt.parameters));
  return loop().add(std::move(requests));
}

std::vector<float> Engine::logits(std::span<const int64_t> token_ids, const Progress& progress) {
  const std::vector<int32_t> tokens = rules_.check_prompt(token_ids);
  const int64_t count = std::ssize(tokens);
  const int64_t row_bytes = rules_.vocabulary * size_of(DType::kFloat32);
  require(count <= kMostLogitBytes / row_bytes, "the logits of ", count, " tokens would pass the limit of ",
          describe_bytes(kMostLogitBytes), ", which is ", kMostLogitBytes / row_bytes,
          " tokens of this model");
  std::vector<float> values(count * rules_.vocabulary);

  loop().between_steps([&] {
    scheduler_.make_room(count);
    SequenceState state(pools_, {}, {});
    for (int64_t first = 0; first < count; first += limits_.tokens) {
      const int64_t end = std::min(first + limits_.tokens, count);
      state.slide_to(first);
      state.grow({end, end});
      const SequenceRun run{.tokens = std::span(tokens).subspan(first, end - first),
                            .first_position = first,
                            .tables = state.tables(),
                            .slot = state.begin_run(first, end, /*has_draft=*/false)};
      runner_.run_for_logits(run, &values[first * rules_.vocabulary]);
      state.finish_run();
      if (progress) progress(run.end_position(), count);
    }
  });
  return values;
}

void Engine::warm_up() {
  loop().between_steps([&] { runner_.warm_up(); });
}

void Engine::reset_prefix_cache() {
  loop().between_steps([&] { pools_.forget_prefixes(); });
}

void Engine::observe(StepObservers observers) {
  loop().between_steps([&] { runner_.observe(std::move(observers)); });
}

void Engine::use_drafter(std::shared_ptr<Drafter> drafter) {
  require(!drafter || limits_.draft_tokens > 0, "a drafter needs an engine with a speculative_config");
  loop().between_steps([&] { scheduler_.use_drafter(std::move(drafter)); });
}

void Engine::use_model_drafter(bool adaptive) {
  require(executor_.has_drafter(), "the model has no drafter of its own");
  loop().between_steps([&] {
    pools_.forget_prefixes();  // they may lack the drafter's rows
    scheduler_.use_model_drafter(draft_policy(adaptive));
  });
}

void Engine::record_drafts(bool is_on) {
  loop().between_steps([&] { runner_.drafter().record(is_on); });
}

std::vector<DraftRecord> Engine::take_drafts() {
  std::vector<DraftRecord> records;
  loop().between_steps([&] { records = runner_.drafter().take_records(); });
  return records;
}

DraftPolicy Engine::draft_policy(bool adaptive) const {
  if (!adaptive) return DraftPolicy(limits_.draft_tokens);
  return DraftPolicy(limits_.draft_tokens, [this](int64_t sequences, int64_t draft_tokens) {
    return drafting_step_microseconds(executor_, sequences, draft_tokens);
  });
}

PlanReport Engine::plan() const {
  PlanReport report = model_report_;
  report.device = description_;
  report.program = executor_.plan();
  report.fits = true;
  report.max_model_len = budget_.max_model_len;
  report.memory_note = budget_.note();
  report.capacity = budget_.capacity;
  report.sequences = budget_.sequences;
  report.warnings.insert(report.warnings.end(), warnings_.begin(), warnings_.end());
  return report;
}

}  // namespace nybble
