#include "nybble/engine/step_runner.h"

#include <algorithm>
#include <set>

namespace nybble {
namespace {

// Padding wakes experts of its own, which costs most in a small step.
int64_t padded_size(int64_t tokens) { return tokens <= 16 ? tokens : round_up(tokens, 8); }

template <class Element>
Element* elements_of(const Buffer& buffer) {
  return reinterpret_cast<Element*>(buffer.get());
}

}  // namespace

StepRunner::SamplerOutput::SamplerOutput(Device& device, int64_t rows, int64_t drafts)
    : token_buffer(device.allocate((rows + drafts) * int64_t{sizeof(int32_t)}, "sampled tokens")),
      report_buffer(device.allocate(rows * int64_t{sizeof(LogprobReport)}, "log-probabilities")),
      tokens(elements_of<int32_t>(token_buffer)),
      reports(elements_of<LogprobReport>(report_buffer)),
      token_staging(device, rows * int64_t{sizeof(int32_t)}),
      report_staging(device, rows * int64_t{sizeof(LogprobReport)}) {}

SampledTokens StepRunner::SamplerOutput::download(const LogitRows& rows) {
  return {token_staging.download(tokens, rows.count),
          report_staging.download(reports, rows.has_reports ? rows.count : 0)};
}

// The CPU gains nothing from overlap or padding. The reference device has both, so that tests need no GPU.
StepRunner::StepRunner(Device& device, const Executor& executor, Group& group, const RunnerOptions& options)
    : device_(&device),
      executor_(&executor),
      group_(&group),
      options_(options),
      acts_as_gpu_(device.description().backend != Backend::kCpu),
      metadata_(device, executor.plan().state, options.limits, options.max_model_len),
      adjustments_(device),
      draws_(device, options.limits.draws(), options.limits.draft_tokens * options.limits.drafter_rows()),
      scored_(device, options.limits.tokens) {
  if (!executor.has_drafter()) return;
  drafter_.emplace(device, executor, options.limits, metadata_.page_table_stride(), draws_.tokens,
                   options.use_graphs && acts_as_gpu_);
}

DraftRunner& StepRunner::drafter() {
  if (!drafter_) fail("the model has no drafter of its own");
  return *drafter_;
}

void StepRunner::observe(StepObservers observers) {
  require(group_->ranks() == 1, "the steps of several ranks cannot be observed");
  observers_ = std::move(observers);
}

void StepRunner::lead(StepOrder order, std::span<const SequenceRun> runs) {
  if (group_->leads() && group_->ranks() > 1) send_order(*group_, order, runs);
}

// The leader's draws replace this rank's, so it needs no adjustments.
void StepRunner::follow() {
  while (true) {
    const ReceivedOrder received(*group_);
    switch (received.order()) {
      case StepOrder::kForward:
        forward(received.runs());
        break;
      case StepOrder::kSample:
        sample({});
        while (open_steps_.size() > 1) wait();
        break;
      case StepOrder::kScore:
        for_scored_logits([](int64_t, const MatrixView&) {});
        device_->queue_fence()();
        break;
      case StepOrder::kCaptureDrafter:
        drafter().capture_for(step_);
        break;
      case StepOrder::kCapturePasses:
        drafter().capture_passes();
        break;
    }
  }
}

void StepRunner::forward(std::span<const SequenceRun> runs) {
  lead(StepOrder::kForward, runs);
  if (runs.front().drafting && std::ranges::any_of(runs, &SequenceRun::has_draft))
    await_drafts_ = drafter().download_drafts();
  const std::optional<int64_t> size = graph_size(runs);
  step_is_graph_ = size.has_value();
  step_ = size ? queue_graph(runs, *size) : queue_eagerly(runs);
}

void StepRunner::sample(std::span<const DrawAdjustment> adjustments) {
  lead(StepOrder::kSample);
  if (step_.draws.count > 0) {
    SampleOp::Arguments arguments{.logits = executor_->logits(step_.draws.count),
                                  .rows = step_.draws.sampling,
                                  .token_ids = draws_.tokens,
                                  .reports = step_.draws.has_reports ? draws_.reports : nullptr};
    if (!adjustments.empty()) adjustments_.send(adjustments, arguments);
    executor_->sample(arguments);
  }
  for_scored_logits([&](int64_t first, const MatrixView& logits) {
    executor_->sample({.logits = logits,
                       .rows = step_.scored.sampling + first,
                       .token_ids = scored_.tokens + first,
                       .reports = scored_.reports + first});
  });
  const bool has_drafter = step_.drafting.next_token_ids != nullptr;
  if (has_drafter) {
    const bool is_forced = observers_.forced_acceptance && step_.input.has_drafts;
    drafter().accept(step_, is_forced ? observers_.forced_acceptance() : -1);
  }
  const StepResult result{draws_.download(step_.draws), scored_.download(step_.scored)};
  open_steps_.push_back({result, device_->queue_fence()});
  // The host reads the draws, and queues the next step, while the drafter runs.
  if (has_drafter) drafter().draft(step_, step_is_graph_);
}

StepResult StepRunner::wait() {
  const OpenStep step = std::move(open_steps_.front());
  open_steps_.pop_front();
  step.fence();
  group_->check();
  if (observers_.finished) observers_.finished();
  return step.result;
}

// The rows that a request would score, and then the one that it would draw from.
void StepRunner::run_for_logits(SequenceRun run, float* logits) {
  const SamplingRow draw;
  run.draws = {&draw, 1};
  run.scoring = {.tokens = run.tokens.subspan(1)};
  forward({&run, 1});
  lead(StepOrder::kScore);
  download_rows(executor_->logits(1), logits + step_.scored.count * executor_->vocabulary());
  for_scored_logits([&](int64_t first, const MatrixView& rows) {
    download_rows(rows, logits + first * executor_->vocabulary());
  });
  group_->check();
}

void StepRunner::warm_up() {
  if (!acts_as_gpu_) return;
  const StepLimits limits = options_.limits;
  std::set<int64_t> range_starts;
  for (const RolePlan& operation : executor_->plan().operations) {
    for (const TokenRangePlan& range : operation.plan.ranges) range_starts.insert(range.first_tokens);
  }
  // Memory that went after planning, as NCCL's does, may have cut the step below the plan's.
  range_starts.erase(range_starts.upper_bound(limits.tokens), range_starts.end());
  const auto sizes_up_to = [&](int64_t most) {
    std::set<int64_t> sizes(range_starts.begin(), range_starts.upper_bound(most));
    for (int64_t size = 1; size <= std::min(kLargestGraph, most); ++size)
      sizes.insert(std::min(padded_size(size), most));
    return sizes;
  };
  for (const int64_t size : sizes_up_to(limits.sequences)) run_padding(size, 1);
  if (limits.draft_tokens > 0) {
    for (const int64_t size : sizes_up_to(limits.verified_tokens())) {
      run_padding(size, std::min(1 + limits.draft_tokens, options_.max_model_len), /*as_drafts=*/true);
    }
  }
  range_starts.insert(std::min<int64_t>(2, limits.tokens));  // the shortest run that does not decode
  for (const int64_t tokens : range_starts) run_padding(tokens, options_.max_model_len);
  if (!drafter_) return;
  lead(StepOrder::kCapturePasses);
  drafter_->capture_passes();
}

std::optional<int64_t> StepRunner::graph_size(std::span<const SequenceRun> runs) const {
  if (!options_.use_graphs || !acts_as_gpu_ || observers_.launch) return std::nullopt;
  int64_t tokens = 0;
  for (const SequenceRun& run : runs) {
    if (run.draws.size() != run.tokens.size()) return std::nullopt;
    tokens += std::ssize(run.tokens);
  }
  if (tokens > kLargestGraph) return std::nullopt;
  return std::min(padded_size(tokens), options_.limits.draws());
}

StepView StepRunner::queue_eagerly(std::span<const SequenceRun> runs) {
  const StepView step = upload(runs);
  executor_->run_body(step.input, {.observer = observers_.launch});
  if (step.draws.count > 0) executor_->run_head(step.input, step.draws.rows, step.draws.count);
  return step;
}

// The sampler stays outside the graph, because what it launches depends on the requests. Empty runs make up
// as many runs as tokens, so one graph serves drafts of any lengths.
StepView StepRunner::queue_graph(std::span<const SequenceRun> runs, int64_t size) {
  static constexpr int32_t kPaddingToken = 0;
  int64_t padding = size;
  for (const SequenceRun& run : runs) padding -= std::ssize(run.tokens);
  padded_runs_.assign(runs.begin(), runs.end());
  padded_runs_.insert(padded_runs_.end(), padding, padding_run({&kPaddingToken, 1}));
  padded_runs_.resize(size, padding_run({}));
  const StepView step = upload(padded_runs_);
  Graph& graph = graphs_[{size, step.input.has_drafts}];
  if (!graph) {
    graph = device_->capture([executor = executor_, input = step.input] {
      executor->run_body(input);
      executor->run_head(input, nullptr, input.tokens);
    });
  }
  graph();
  return step;
}

StepView StepRunner::upload(std::span<const SequenceRun> runs) {
  StepView step = metadata_.upload(runs);
  step.input.draws = draws_.tokens;
  return step;
}

void StepRunner::for_scored_logits(const std::function<void(int64_t, const MatrixView&)>& visit) {
  for (int64_t first = 0; first < step_.scored.count; first += executor_->max_logit_rows()) {
    const int64_t count = std::min(executor_->max_logit_rows(), step_.scored.count - first);
    executor_->run_head(step_.input, step_.scored.rows + first, count);
    visit(first, executor_->logits(count));
  }
}

// Row by row, because rows are padded on the device.
void StepRunner::download_rows(const MatrixView& logits, float* target) {
  for (int64_t row = 0; row < logits.rows; ++row) {
    device_->download(target + row * logits.columns, logits.row<float>(row),
                      logits.columns * size_of(logits.dtype));
  }
}

SequenceRun StepRunner::padding_run(std::span<const int32_t> tokens) {
  const StateLayout& layout = executor_->plan().state;
  for (size_t table = scratch_tables_.size(); table < layout.tables().size(); ++table) {
    scratch_tables_.emplace_back(layout.pages_for(options_.limits.tokens, table),
                                 executor_->state().scratch_page(table));
  }
  return {.tokens = tokens, .tables = scratch_tables_, .slot = {executor_->state().scratch_slot()}};
}

// With every feature of the sampler.
void StepRunner::run_padding(int64_t tokens, int64_t longest_run, bool as_drafts) {
  const std::vector<int32_t> token_ids(std::min(tokens, longest_run));
  const std::vector<SamplingRow> draws(token_ids.size(), {.top_logprobs = 0});
  const AdjustedToken bias{.token = 0};
  std::vector<SequenceRun> runs;
  std::vector<DrawAdjustment> adjustments;
  for (; tokens > 0 && std::ssize(runs) < options_.limits.draws(); tokens -= longest_run) {
    SequenceRun& run =
        runs.emplace_back(padding_run(std::span(token_ids).first(std::min(tokens, longest_run))));
    run.draws = std::span(draws).first(as_drafts ? run.tokens.size() : 1);
    if (drafter_) run.drafting = DraftOrder{};
    adjustments.insert(adjustments.end(), run.draws.size(), {.tokens = {&bias, 1}});
  }
  forward(runs);
  if (drafter_ && step_is_graph_) {
    lead(StepOrder::kCaptureDrafter);
    drafter_->capture_for(step_);
  }
  sample(adjustments);
  wait();
}

}  // namespace nybble
