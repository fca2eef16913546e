#include "nybble/engine/engine.h"

#include <unistd.h>

#include <algorithm>

#include "nybble/core/byte_size.h"
#include "nybble/engine/checked_device.h"
#include "nybble/engine/fallbacks.h"

namespace nybble {
namespace {

constexpr int64_t kMostLogitBytes = int64_t{16} << 30;

std::unique_ptr<Device> check_and_open(const EngineOptions& options, const Model& model) {
  check_options(options, model.max_positions);
  return open_device(options.device);
}

// Pages that go back to the pool however the scope ends.
class PageLoan {
 public:
  PageLoan(PagePool& pool, int64_t count) : pool_(pool) { pool.extend(pages_, count); }
  PageLoan(const PageLoan&) = delete;
  PageLoan& operator=(const PageLoan&) = delete;
  ~PageLoan() { pool_.give_back(pages_); }

  [[nodiscard]] std::span<const int32_t> pages() const { return pages_; }

 private:
  PagePool& pool_;
  std::vector<int32_t> pages_;
};

}  // namespace

Engine::Engine(Model model, const EngineOptions& options, const Progress& progress)
    : device_(check_and_open(options, model)),
      description_(checked_device(
          device_->description(),
          [&](const DeviceDescription& device) { return plan_decoder(model, options, device); })),
      model_report_{.architecture = model.architecture,
                    .checkpoint_bytes = model.checkpoint_bytes,
                    .warnings = model.warnings},
      limits_(step_limits(options, description_)),
      max_positions_(model.max_positions),
      rules_{.vocabulary = model.vocabulary, .end_tokens = model.end_tokens},
      decoder_(std::move(model), description_, decoder_options(options, description_)),
      budget_(budget_memory(decoder_.plan(), max_positions_, options, description_, device_->free_memory())),
      pool_(budget_.kv_pages),
      scheduler_({limits_, rules_.vocabulary, options.enable_prefix_caching}, pool_),
      runner_(*device_, decoder_,
              {.limits = limits_,
               .max_model_len = budget_.max_model_len,
               .scratch_page = static_cast<int32_t>(budget_.kv_pages),
               .use_graphs = !options.enforce_eager}),
      warnings_(fallback_warnings(options, description_, decoder_.plan())),
      process_(getpid()) {
  if (budget_.warning) warnings_.push_back(*budget_.warning);
  rules_.max_model_len = budget_.max_model_len;
  decoder_.load(*device_, budget_.kv_pages + 1, progress);
  scheduler_.use_drafter(make_drafter(options));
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
    scheduler_.make_room(pages_for(count));
    const PageLoan loan(pool_, pages_for(count));
    for (int64_t first = 0; first < count; first += limits_.tokens) {
      const SequenceRun run{std::span(tokens).subspan(first, std::min(limits_.tokens, count - first)), first,
                            loan.pages()};
      runner_.run_for_logits(run, &values[first * rules_.vocabulary]);
      if (progress) progress(run.end_position(), count);
    }
  });
  return values;
}

void Engine::warm_up() {
  loop().between_steps([&] { runner_.warm_up(); });
}

void Engine::reset_prefix_cache() {
  loop().between_steps([&] { pool_.forget_prefixes(); });
}

void Engine::observe(StepObservers observers) {
  loop().between_steps([&] { runner_.observe(std::move(observers)); });
}

void Engine::use_drafter(std::shared_ptr<Drafter> drafter) {
  require(!drafter || limits_.draft_tokens > 0, "a drafter needs an engine with a speculative_config");
  loop().between_steps([&] { scheduler_.use_drafter(std::move(drafter)); });
}

PlanReport Engine::plan() const {
  PlanReport report = model_report_;
  report.device = description_;
  report.decoder = decoder_.plan();
  report.fits = true;
  report.max_model_len = budget_.max_model_len;
  report.memory_note = budget_.warning;
  report.warnings.insert(report.warnings.end(), warnings_.begin(), warnings_.end());
  return report;
}

}  // namespace nybble
