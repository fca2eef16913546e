#include "nybble/engine/engine.h"

#include <unistd.h>

#include <algorithm>

#include "nybble/core/byte_size.h"
#include "nybble/engine/fallbacks.h"
#include "nybble/engine/step_cost.h"

namespace nybble {
namespace {

constexpr int64_t kMostLogitBytes = int64_t{16} << 30;

std::unique_ptr<Device> check_and_open(const EngineOptions& options, const Model& model) {
  check_options(options, model.max_positions);
  return open_device(options.device);
}

}  // namespace

Engine::Engine(Model model, const EngineOptions& options, const Progress& progress,
               std::shared_ptr<Group> group)
    : Engine(check_and_open(options, model), std::move(model), options, progress, std::move(group)) {}

Engine::Engine(std::unique_ptr<Device> device, Model&& model, const EngineOptions& options,
               const Progress& progress, std::shared_ptr<Group> group)
    : group_(group ? std::move(group) : std::make_shared<Group>()),
      model_report_{.architecture = model.architecture,
                    .checkpoint_bytes = model.checkpoint_bytes,
                    .warnings = model.warnings,
                    .max_positions = model.max_positions,
                    .ranks = model.shard.ranks},
      rules_{.vocabulary = model.vocabulary, .end_tokens = model.end_tokens},
      rank_(std::make_unique<Rank>(std::move(device), std::move(model), options, *group_, progress)),
      pools_(executor().plan().state, rank_->budget().capacity),
      scheduler_({rank_->limits(), rules_.vocabulary, options.enable_prefix_caching, rules_.end_tokens,
                  max_model_len()},
                 pools_),
      warnings_(fallback_warnings(options, rank_->description(), executor().plan())),
      process_(getpid()) {
  warnings_.insert(warnings_.end(), rank_->budget().warnings.begin(), rank_->budget().warnings.end());
  rules_.max_model_len = max_model_len();
  if (executor().has_drafter()) {
    scheduler_.use_model_drafter(
        draft_policy(options.speculative_config.value_or(SpeculationOptions{}).adaptive));
  } else {
    scheduler_.use_drafter(make_drafter(options));
  }
  loop_ = std::make_unique<EngineLoop>(scheduler_, rank_->runner());
  on_group_end_.emplace(group_->ending(), [this] { loop_->ask_to_stop(group_->reason()); });
}

// A forked child has no threads to stop, and would wait for them for ever.
Engine::~Engine() {
  stop();
  if (!is_forked()) return;
  std::ignore = loop_.release();
  if (group_->ranks() > 1) std::ignore = rank_.release();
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
  if (is_forked()) return;
  loop_->stop();
  group_->dismiss("it was shut down");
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
    for (int64_t first = 0; first < count; first += rank_->limits().tokens) {
      const int64_t end = std::min(first + rank_->limits().tokens, count);
      state.slide_to(first);
      state.grow({end, end});
      const SequenceRun run{.tokens = std::span(tokens).subspan(first, end - first),
                            .first_position = first,
                            .tables = state.tables(),
                            .slot = state.begin_run(first, end, /*has_draft=*/false)};
      rank_->runner().run_for_logits(run, &values[first * rules_.vocabulary]);
      state.finish_run();
      if (progress) progress(run.end_position(), count);
    }
  });
  return values;
}

void Engine::warm_up() {
  loop().between_steps([&] { rank_->runner().warm_up(); });
}

void Engine::reset_prefix_cache() {
  loop().between_steps([&] { pools_.forget_prefixes(); });
}

ExpertTraffic Engine::expert_traffic() {
  ExpertTraffic traffic;
  loop().between_steps([&] { traffic = executor().expert_traffic(); });
  return traffic;
}

void Engine::observe(StepObservers observers) {
  loop().between_steps([&] { rank_->runner().observe(std::move(observers)); });
}

void Engine::use_drafter(std::shared_ptr<Drafter> drafter) {
  require(!drafter || rank_->limits().draft_tokens > 0,
          "a drafter needs an engine with a speculative_config");
  loop().between_steps([&] { scheduler_.use_drafter(std::move(drafter)); });
}

void Engine::use_model_drafter(bool adaptive) {
  require(executor().has_drafter(), "the model has no drafter of its own");
  loop().between_steps([&] {
    pools_.forget_prefixes();  // they may lack the drafter's rows
    scheduler_.use_model_drafter(draft_policy(adaptive));
  });
}

void Engine::record_drafts(bool is_on) {
  loop().between_steps([&] { rank_->runner().drafter().record(is_on); });
}

std::vector<DraftRecord> Engine::take_drafts() {
  std::vector<DraftRecord> records;
  loop().between_steps([&] { records = rank_->runner().drafter().take_records(); });
  return records;
}

DraftPolicy Engine::draft_policy(bool adaptive) const {
  if (!adaptive) return DraftPolicy(rank_->limits().draft_tokens);
  return DraftPolicy(rank_->limits().draft_tokens, [this](int64_t sequences, int64_t draft_tokens) {
    return drafting_step_microseconds(executor(), sequences, draft_tokens);
  });
}

PlanReport Engine::plan() const {
  PlanReport report = model_report_;
  report.device = rank_->description();
  report.program = executor().plan();
  report.fits = true;
  report.set_budget(rank_->budget());
  report.warnings.insert(report.warnings.end(), warnings_.begin(), warnings_.end());
  return report;
}

}  // namespace nybble
