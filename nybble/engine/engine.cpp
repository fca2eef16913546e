#include "nybble/engine/engine.h"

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
  PageLoan(PagePool& pool, int64_t count) : pool_(pool), pages_(pool.take(count)) {}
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
      limits_(step_limits(options, description_)),
      max_positions_(model.max_positions),
      rules_{.vocabulary = model.vocabulary, .end_tokens = model.end_tokens},
      decoder_(std::move(model), description_, decoder_options(options, description_)),
      budget_(budget_memory(decoder_.plan(), max_positions_, options, description_, device_->free_memory())),
      pool_(budget_.kv_pages),
      scheduler_(limits_, pool_),
      runner_(*device_, decoder_, limits_, budget_.max_model_len, !options.enforce_eager),
      warnings_(fallback_warnings(options, description_, decoder_.plan())) {
  if (budget_.warning) warnings_.push_back(*budget_.warning);
  rules_.max_model_len = budget_.max_model_len;
  decoder_.load(*device_, budget_.kv_pages, progress);
}

RequestId Engine::add_request(std::span<const int64_t> token_ids, const SamplingParameters& parameters) {
  Request request = rules_.make_request(token_ids, parameters);
  const std::lock_guard lock(mutex_);
  return scheduler_.add(std::move(request));
}

void Engine::cancel(RequestId request) {
  const std::lock_guard lock(mutex_);
  scheduler_.cancel(request);
}

bool Engine::has_requests() const {
  const std::lock_guard lock(mutex_);
  return scheduler_.has_requests();
}

std::vector<TokenEvent> Engine::step() {
  const std::lock_guard lock(mutex_);
  return scheduler_.step(runner_);
}

std::vector<float> Engine::logits(std::span<const int64_t> token_ids, const Progress& progress) {
  const std::vector<int32_t> tokens = rules_.check_prompt(token_ids);
  const int64_t count = std::ssize(tokens);
  const int64_t row_bytes = rules_.vocabulary * size_of(DType::kFloat32);
  require(count <= kMostLogitBytes / row_bytes, "the logits of ", count, " tokens would pass the limit of ",
          describe_bytes(kMostLogitBytes), ", which is ", kMostLogitBytes / row_bytes,
          " tokens of this model");
  std::vector<float> values(count * rules_.vocabulary);

  const std::lock_guard lock(mutex_);
  const PageLoan loan(pool_, pages_for(count));
  for (int64_t first = 0; first < count; first += limits_.tokens) {
    const SequenceRun run{std::span(tokens).subspan(first, std::min(limits_.tokens, count - first)), first,
                          loan.pages()};
    runner_.run_for_logits(run, &values[first * rules_.vocabulary]);
    if (progress) progress(run.end_position(), count);
  }
  return values;
}

void Engine::observe_routing(RoutingObserver observer) {
  const std::lock_guard lock(mutex_);
  runner_.observe_routing(std::move(observer));
}

}  // namespace nybble
