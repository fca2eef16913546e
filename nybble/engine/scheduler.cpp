#include "nybble/engine/scheduler.h"

#include <algorithm>

#include "nybble/core/error.h"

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

Scheduler::Scheduler(const SchedulerOptions& options, PagePool& pool) : options_(options), pool_(&pool) {
  totals_.accepted_tokens.resize(options.limits.draft_tokens);
}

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
  if (is_drafting() && open_steps_.empty()) add_drafts();
  launch_scheduled(runner);
  return true;
}

std::vector<RequestOutput> Scheduler::finish_step(Runner& runner) {
  StepResult result = runner.wait();
  std::vector<RequestOutput> outputs;
  outputs.reserve(result.draws.tokens.size());
  for (const Claim& claim : open_steps_.front()) {
    const SampledTokens scored = take_first(result.scored, claim.scored_tokens);
    const SampledTokens draws = take_first(result.draws, claim.draws);
    const auto found = sequences_.find(claim.request);
    if (found == sequences_.end()) continue;  // it ended after the step was launched
    if (std::optional<RequestOutput> output = receive(found->second, scored, draws)) {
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

// Drafts get only the tokens and pages that are left over, so they never delay or pre-empt a request.
void Scheduler::add_drafts() {
  std::vector<DraftRequest> requests;
  std::vector<ScheduledRun*> entries;
  for (ScheduledRun& entry : scheduled_) {
    if (entry.run.tokens.size() > 1 || !entry.run.sampling) continue;
    const DraftRequest request =
        entry.sequence->draft_request(std::min(options_.limits.draft_tokens, spare_tokens_));
    if (request.most_tokens == 0) continue;
    requests.push_back(request);
    entries.push_back(&entry);
  }
  if (requests.empty()) return;

  std::vector<Draft> drafts = drafter_->propose(requests);
  require(drafts.size() == requests.size(), "the drafter gave ", drafts.size(), " drafts for ",
          requests.size(), " requests");
  for (size_t index = 0; index < drafts.size(); ++index) {
    Draft& draft = drafts[index];
    draft.resize(std::min({std::ssize(draft), requests[index].most_tokens, spare_tokens_}));
    for (const int32_t token : draft) {
      require(token >= 0 && token < options_.vocabulary, "the drafter proposed token id ", token,
              ", outside the vocabulary of ", options_.vocabulary);
    }
    auto& [sequence, run] = *entries[index];
    sequence->take_draft(std::move(draft), *pool_, run);
    spare_tokens_ -= std::ssize(sequence->draft());
  }
}

void Scheduler::launch_scheduled(Runner& runner) {
  std::stable_partition(scheduled_.begin(), scheduled_.end(),
                        [](const auto& entry) { return entry.run.tokens.size() == 1; });
  runs_.clear();
  for (const auto& [sequence, run] : scheduled_) {
    runs_.push_back(run);
    for (int64_t index = 0; index < std::ssize(sequence->draft()); ++index) {
      runs_.push_back(sequence->draft_run(run, index));
    }
  }
  runner.launch(runs_);

  std::vector<Claim>& claims = open_steps_.emplace_back();
  int64_t first_draw = 0;
  for (const auto& [sequence, run] : scheduled_) {
    const int64_t draws = run.sampling ? 1 + std::ssize(sequence->draft()) : 0;
    claims.push_back({sequence->id(), std::ssize(run.scoring.tokens), draws});
    if (run.sampling) sequence->await_draw(static_cast<int32_t>(first_draw));
    first_draw += draws;
    if (sequence->is_full()) stop_running(*sequence);
  }
}

void Scheduler::stop_running(Sequence& sequence) {
  if (options_.caches_prefixes) sequence.publish_pages(*pool_);
  sequence.give_back_pages(*pool_);
  running_.erase(sequence.id());
  if (drafter_) drafter_->forget(sequence.id());
}

std::optional<RequestOutput> Scheduler::receive(Sequence& sequence, const SampledTokens& scored,
                                                SampledTokens draws) {
  if (has_failed(scored)) return RequestOutput::failed(sequence.id(), kNotFinite);
  for (const LogprobReport& report : scored.reports) sequence.receive_score(report, options_.vocabulary);
  if (draws.tokens.empty()) return std::nullopt;
  RequestOutput output = receive_draw(sequence, take_first(draws, 1));
  if (!draws.tokens.empty()) verify_draft(sequence, draws, output);
  return output;
}

RequestOutput Scheduler::receive_draw(Sequence& sequence, const SampledTokens& draw) {
  if (has_failed(draw)) return RequestOutput::failed(sequence.id(), kNotFinite);
  ++totals_.output_tokens;
  return sequence.receive_draw(draw.tokens.front(), draw.reports.data(), options_.vocabulary);
}

void Scheduler::verify_draft(Sequence& sequence, SampledTokens draws, RequestOutput& output) {
  ++totals_.drafts;
  totals_.draft_tokens += std::ssize(sequence.draft());
  for (size_t place = 0; const int32_t drafted : sequence.draft()) {
    if (output.finish_reason || output.tokens.back() != drafted) break;
    ++totals_.accepted_tokens[place++];
    sequence.accept_drafted_token();
    output.append(receive_draw(sequence, take_first(draws, 1)));
  }
  sequence.drop_draft(*pool_);
}

}  // namespace nybble
