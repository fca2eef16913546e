#include "nybble/engine/scheduler.h"

#include <algorithm>

namespace nybble {
namespace {

// The last token is drawn but never run.
int64_t pages_needed(const Request& request) { return pages_for(request.final_length - 1); }

}  // namespace

SequenceRun Scheduler::Sequence::next_run(int64_t most_tokens) const {
  SequenceRun run{std::span(request.tokens).subspan(cached, std::min(pending(), most_tokens)), cached, pages};
  if (pending() <= most_tokens) {
    // A draw depends on the request's seed and the position alone, never on the rest of the batch.
    run.sampling = request.sampling;
    run.sampling->seed = random_bits(request.sampling.seed, request.tokens.size());
  }
  return run;
}

TokenEvent Scheduler::Sequence::append(int32_t token) {
  if (token == kNoToken) return {id, token, FinishReason::kError};
  request.tokens.push_back(token);
  if (std::ranges::count(request.stop_tokens, token) > 0) return {id, token, FinishReason::kStop};
  if (std::ssize(request.tokens) == request.final_length) return {id, token, FinishReason::kLength};
  return {id, token};
}

RequestId Scheduler::add(Request request) {
  require(pages_needed(request) <= pool_->capacity(), "a request of ", request.final_length,
          " tokens can never fit a KV cache of ", pool_->capacity() * kPageTokens);
  waiting_.push_back({next_id_, std::move(request)});
  return next_id_++;
}

void Scheduler::cancel(RequestId id) {
  std::erase_if(waiting_, [&](const Sequence& sequence) { return sequence.id == id; });
  retire(id);
}

std::vector<TokenEvent> Scheduler::step(Runner& runner) {
  admit();
  if (running_.empty()) return {};
  fill_runs();
  next_tokens_.resize(runs_.size());
  runner.run(runs_, next_tokens_);

  std::vector<TokenEvent> events;
  events.reserve(runs_.size());
  for (size_t index = 0; index < runs_.size(); ++index) {
    running_[index].cached = runs_[index].end_position();
    if (runs_[index].sampling) events.push_back(running_[index].append(next_tokens_[index]));
  }
  for (const TokenEvent& event : events) {
    if (event.finish_reason) retire(event.request);
  }
  return events;
}

// Starts requests while the running ones leave some of the step's tokens unused.
void Scheduler::admit() {
  int64_t spare_tokens = limits_.tokens;
  for (const Sequence& sequence : running_) spare_tokens -= sequence.pending();
  while (!waiting_.empty() && spare_tokens > 0 && std::ssize(running_) < limits_.sequences) {
    const int64_t pages = pages_needed(waiting_.front().request);
    if (pages > pool_->available()) return;
    Sequence& sequence = running_.emplace_back(std::move(waiting_.front()));
    waiting_.pop_front();
    sequence.pages = pool_->take(pages);
    spare_tokens -= sequence.pending();
  }
}

void Scheduler::fill_runs() {
  runs_.clear();
  int64_t spare_tokens = limits_.tokens;
  for (const Sequence& sequence : running_) {
    runs_.push_back(sequence.next_run(spare_tokens));
    spare_tokens -= std::ssize(runs_.back().tokens);
  }
}

void Scheduler::retire(RequestId id) {
  const auto found = std::ranges::find(running_, id, &Sequence::id);
  if (found == running_.end()) return;
  pool_->give_back(found->pages);
  running_.erase(found);
}

}  // namespace nybble
