#include "nybble/engine/scheduler.h"

#include <algorithm>

namespace nybble {
namespace {

constexpr const char* kNotFinite =
    "the model's logits are not finite (NaN or infinity), so no token can be drawn; "
    "the checkpoint's weights may be corrupt";

SampledTokens take_first(SampledTokens& rest, int64_t count) {
  const int64_t reports = rest.reports.empty() ? 0 : count;
  const SampledTokens first{rest.tokens.first(count), rest.reports.first(reports)};
  rest = {rest.tokens.subspan(count), rest.reports.subspan(reports)};
  return first;
}

bool has_failed(const SampledTokens& sampled) { return std::ranges::count(sampled.tokens, kNoToken) > 0; }

}  // namespace

void Scheduler::add(RequestId id, Request request) {
  waiting_[id] = &sequences_.try_emplace(id, id, std::move(request)).first->second;
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  if (running_.contains(id)) stop_running(found->second);
  waiting_.erase(id);
  sequences_.erase(found);
}

void Scheduler::clear() {
  while (!sequences_.empty()) cancel(sequences_.begin()->first);
  open_steps_.clear();
}

bool Scheduler::launch_step(Runner& runner) {
  const bool preempted = grow_running();
  scheduled_.clear();
  spare_tokens_ = options_.limits.tokens;
  for (const auto& [id, sequence] : running_) schedule(*sequence);
  // A request that was just pre-empted is first in the queue, and may still await a draw.
  while (!preempted && start_oldest()) schedule(*running_.rbegin()->second);
  if (scheduled_.empty()) return false;
  launch_scheduled(runner);
  return true;
}

std::vector<RequestOutput> Scheduler::finish_step(Runner& runner) {
  StepResult result = runner.wait();
  std::vector<RequestOutput> outputs;
  outputs.reserve(result.draws.tokens.size());
  for (const Claim& claim : open_steps_.front()) {
    const SampledTokens scored = take_first(result.scored, claim.scored_tokens);
    const SampledTokens draw = take_first(result.draws, claim.draws ? 1 : 0);
    const auto found = sequences_.find(claim.request);
    if (found == sequences_.end()) continue;  // it ended after the step was launched
    if (std::optional<RequestOutput> output = receive(found->second, scored, draw)) {
      if (output->finish_reason) cancel(claim.request);
      outputs.push_back(*std::move(output));
    }
  }
  open_steps_.pop_front();
  ++totals_.steps;
  return outputs;
}

void Scheduler::make_room(int64_t pages) {
  while (pool_->available() < pages && !running_.empty()) preempt_newest();
}

EngineStatistics Scheduler::statistics() const {
  EngineStatistics statistics = totals_;
  statistics.waiting = std::ssize(waiting_);
  statistics.running = std::ssize(sequences_) - statistics.waiting;
  statistics.kv_pages = pool_->capacity();
  statistics.kv_pages_in_use = pool_->capacity() - pool_->available();
  return statistics;
}

bool Scheduler::grow_running() {
  int64_t missing = 0;
  for (const auto& [id, sequence] : running_) missing += sequence->missing_pages();
  const bool preempts = missing > pool_->available();
  while (missing > pool_->available()) {
    missing -= running_.rbegin()->second->missing_pages();
    preempt_newest();
  }
  for (const auto& [id, sequence] : running_) sequence->take_missing_pages(*pool_);
  return preempts;
}

void Scheduler::preempt_newest() {
  Sequence& sequence = *running_.rbegin()->second;
  stop_running(sequence);
  waiting_[sequence.id()] = &sequence;
  ++totals_.preemptions;
}

bool Scheduler::start_oldest() {
  if (waiting_.empty() || spare_tokens_ == 0 || std::ssize(running_) == options_.limits.sequences)
    return false;
  Sequence& sequence = *waiting_.begin()->second;
  CachedPrefix prefix = pool_->find(sequence.reusable_tokens());
  const int64_t pages = sequence.missing_pages() - std::ssize(prefix.pages) + pool_->count_idle(prefix.pages);
  // A page is left for each running request, or this one would soon be pre-empted and its work wasted.
  if (pages + std::ssize(running_) > pool_->available()) return false;

  if (!sequence.has_started()) {
    totals_.prompt_tokens += sequence.prompt_length();
    totals_.cached_prompt_tokens += std::ssize(prefix.pages) * kPageTokens;
  }
  sequence.start(std::move(prefix), *pool_);
  running_.insert(waiting_.extract(waiting_.begin()));
  return true;
}

void Scheduler::schedule(Sequence& sequence) {
  scheduled_.push_back({&sequence, sequence.schedule(spare_tokens_)});
  spare_tokens_ -= std::ssize(scheduled_.back().run.tokens);
  if (options_.caches_prefixes) sequence.publish_pages(*pool_);
}

void Scheduler::launch_scheduled(Runner& runner) {
  std::ranges::stable_partition(scheduled_, [](const auto& entry) { return entry.run.tokens.size() == 1; });
  runs_.clear();
  for (const ScheduledRun& entry : scheduled_) runs_.push_back(entry.run);
  runner.launch(runs_);

  std::vector<Claim>& claims = open_steps_.emplace_back();
  int32_t draws = 0;
  for (const auto& [sequence, run] : scheduled_) {
    claims.push_back({sequence->id(), std::ssize(run.scoring.tokens), run.sampling.has_value()});
    if (run.sampling) sequence->await_draw(draws++);
    if (sequence->is_full()) stop_running(*sequence);
  }
}

void Scheduler::stop_running(Sequence& sequence) {
  if (options_.caches_prefixes) sequence.publish_pages(*pool_);
  sequence.give_back_pages(*pool_);
  running_.erase(sequence.id());
}

std::optional<RequestOutput> Scheduler::receive(Sequence& sequence, const SampledTokens& scored,
                                                const SampledTokens& draw) {
  if (has_failed(scored) || has_failed(draw)) return RequestOutput::failed(sequence.id(), kNotFinite);
  for (const LogprobReport& report : scored.reports) sequence.receive_score(report, options_.vocabulary);
  if (draw.tokens.empty()) return std::nullopt;
  ++totals_.output_tokens;
  return sequence.receive_draw(draw.tokens.front(), draw.reports.data(), options_.vocabulary);
}

}  // namespace nybble
