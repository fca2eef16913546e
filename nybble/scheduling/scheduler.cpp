#include "nybble/scheduling/scheduler.h"

#include <algorithm>

#include "nybble/core/error.h"
#include "nybble/core/parallel_for.h"

namespace nybble {
namespace {

constexpr const char* kNotFinite =
    "the model's logits are not finite (NaN or infinity), so no token can be drawn; "
    "the checkpoint's weights may be corrupt, or every token is banned";

SampledTokens take_first(SampledTokens& rest, int64_t count) {
  const int64_t reports = rest.reports.empty() ? 0 : count;
  const SampledTokens first{rest.tokens.first(count), rest.reports.first(reports)};
  rest = {rest.tokens.subspan(count), rest.reports.subspan(reports)};
  return first;
}

bool has_failed(const SampledTokens& sampled) { return std::ranges::count(sampled.tokens, kNoToken) > 0; }

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options, StatePools& pools) : options_(options), pools_(&pools) {
  totals_.accepted_tokens.resize(options.limits.draft_tokens);
}

void Scheduler::use_drafter(std::shared_ptr<Drafter> drafter) {
  drafter_ = std::move(drafter);
  policy_.reset();
  drafter_rows_.clear();
}

void Scheduler::use_model_drafter(DraftPolicy policy) {
  use_drafter(nullptr);
  policy_ = std::move(policy);
}

void Scheduler::add(RequestId id, Request request, std::optional<RequestId> group) {
  queue_.enqueue(
      sequences_.try_emplace(id, id, group.value_or(id), std::move(request), options_).first->second);
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  if (!queue_.remove_waiting(found->second)) stop_running(found->second);
  sequences_.erase(found);
}

void Scheduler::clear() {
  while (!sequences_.empty()) cancel(sequences_.begin()->first);
  open_steps_.clear();
}

bool Scheduler::launch_forward(Runner& runner) {
  const bool preempted = grow_running();
  make_way();
  scheduled_.clear();
  spare_tokens_ = options_.limits.shared_tokens();
  pace_masks();
  for (int64_t others = std::ssize(queue_.running()); Sequence * sequence : queue_.running()) {
    --others;
    if (const MaskCost* cost = sequence->mask_cost(); cost != nullptr && cost->rests > 0) continue;
    schedule(*sequence, spare_tokens_ - others);  // a prompt leaves a token for each after it
  }
  while (!preempted && start_next()) schedule(*queue_.running().back(), spare_tokens_);
  if (scheduled_.empty()) return false;
  if (policy_) {
    add_model_drafts();
    order_drafts();
  } else if (is_drafting() && open_steps_.empty()) {
    add_drafts();
  }
  launch_scheduled(runner);
  return true;
}

bool Scheduler::is_drafting() const {
  if (drafter_) return std::ssize(queue_.running()) <= options_.limits.drafting_sequences();
  const auto has_drafts = [](const Claim& claim) { return claim.drafts || claim.draws > 1; };
  return policy_ && !open_steps_.empty() && std::ranges::any_of(open_steps_.back(), has_drafts);
}

void Scheduler::launch_sampling(Runner& runner) {
  adjustments_.clear();
  if (adjusts_logits_) {
    for (const Claim& claim : open_steps_.back()) {
      if (const auto found = sequences_.find(claim.request); found != sequences_.end()) {
        found->second.append_adjustments(adjustments_);
      } else {
        adjustments_.resize(adjustments_.size() + claim.draws);  // the step before has ended it
      }
    }
  }
  runner.sample(adjustments_);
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
      if (claim.drafts) found->second.drop_draft();
      if (output->finish_reason) cancel(claim.request);
      outputs.push_back(*std::move(output));
    }
  }
  open_steps_.pop_front();
  ++totals_.steps;
  return outputs;
}

// A window never needs more than its pool, however long the sequence.
void Scheduler::make_room(int64_t tokens) {
  const auto needed = [&](size_t table) {
    return std::min(pools_->layout().pages_for(tokens, table), pools_->pages(table).capacity());
  };
  while (!(pools_->can_take(needed) && pools_->has_room({}, {})) && !queue_.running().empty()) preempt();
}

EngineStatistics Scheduler::statistics() const {
  EngineStatistics statistics = totals_;
  statistics.waiting = queue_.waiting();
  statistics.running = std::ssize(sequences_) - statistics.waiting;
  statistics.kv_pages = pools_->pages(0).capacity();
  statistics.kv_pages_in_use = std::min(pools_->pages(0).held(), statistics.kv_pages);
  const auto note_usage = [&](int64_t held, int64_t usable) {
    statistics.state_usage =
        std::clamp(static_cast<double>(held) / static_cast<double>(usable), statistics.state_usage, 1.0);
  };
  if (pools_->layout().pools_pages()) {
    note_usage(pools_->pages(0).held() + pools_->pages(1).held(),
               statistics.kv_pages + pools_->pages(1).capacity());
  } else {
    for (size_t table = 0; table < pools_->tables(); ++table)
      note_usage(pools_->pages(table).held(), pools_->pages(table).capacity());
  }
  // The other slots are only for snapshots.
  if (pools_->has_slots())
    note_usage(pools_->slots().held(), std::min(pools_->slots().capacity(), options_.limits.sequences));
  return statistics;
}

bool Scheduler::grow_running() {
  for (Sequence* sequence : queue_.running()) sequence->slide_windows();
  bool preempted = false;
  for (; !running_can_grow(); preempted = true) preempt();
  for (Sequence* sequence : queue_.running()) sequence->take_missing_pages();
  return preempted;
}

bool Scheduler::running_can_grow() const {
  return pools_->can_take([&](size_t table) {
    int64_t missing = 0;
    for (const Sequence* sequence : queue_.running()) missing += sequence->missing_pages(table);
    return missing;
  });
}

// For one waiting sequence a step, so that a burst of arrivals does not throw away much work at once.
void Scheduler::make_way() {
  const Sequence* next = queue_.next_to_start();
  while (next != nullptr && queue_.is_owed_a_place(*next) && !admit(*next)) preempt();
}

void Scheduler::preempt() {
  Sequence& sequence = queue_.next_to_yield();
  stop_running(sequence);
  queue_.enqueue(sequence);
  ++totals_.preemptions;
}

std::optional<CachedPrefix> Scheduler::admit(const Sequence& sequence) const {
  const int64_t running = std::ssize(queue_.running());
  if (running == options_.limits.sequences) return std::nullopt;
  // A page is left for each running request, or this one would soon be pre-empted and its work wasted.
  return sequence.find_start(*pools_, running);
}

// A prompt in this step may be about to leave a snapshot at the end of the pages that they share, as the
// first of a request's choices does. Waiting a step for it costs less than reading those pages' tokens again.
bool Scheduler::should_await_snapshot(const CachedPrefix& prefix) const {
  constexpr int64_t kTokensWorthAStep = 512;
  const int64_t unserved = (prefix.matched_pages - std::ssize(prefix.pages)) * pools_->layout().page_tokens();
  return pools_->has_slots() && unserved >= kTokensWorthAStep &&
         std::ranges::any_of(scheduled_, [](const ScheduledRun& entry) { return !entry.run.is_short(); });
}

void Scheduler::pace_masks() {
  std::vector<MaskCost*> costs;
  for (Sequence* sequence : queue_.running()) {
    if (MaskCost* cost = sequence->mask_cost()) costs.push_back(cost);
  }
  if (costs.empty()) return paced_at_.reset();
  const auto now = std::chrono::steady_clock::now();
  mask_pacer_.plan(costs, costs.size() < queue_.running().size(), now - paced_at_.value_or(now),
                   thread_count());
  paced_at_ = now;
}

bool Scheduler::start_next() {
  Sequence* sequence = queue_.next_to_start();
  // One that was just pre-empted may still await a draw.
  if (sequence == nullptr || spare_tokens_ == 0 || sequence->awaits_draw()) return false;
  std::optional<CachedPrefix> prefix = admit(*sequence);
  if (!prefix || should_await_snapshot(*prefix)) return false;

  const bool is_first_start = !sequence->cached_prompt_tokens();
  sequence->start(*std::move(prefix), *pools_);
  queue_.start(*sequence);
  if (is_first_start) {
    totals_.prompt_tokens += sequence->prompt_length();
    totals_.cached_prompt_tokens += sequence->cached_prompt_tokens().value_or(0);
  }
  return true;
}

void Scheduler::schedule(Sequence& sequence, int64_t most_tokens) {
  const bool is_alone = queue_.running().size() == 1;
  scheduled_.push_back({&sequence, sequence.schedule(is_alone ? options_.limits.tokens : most_tokens)});
  spare_tokens_ = std::max<int64_t>(spare_tokens_ - std::ssize(scheduled_.back().run.tokens), 0);
}

// Drafts get only the tokens and pages that are left over, so they never delay or pre-empt a request.
void Scheduler::add_drafts() {
  std::vector<DraftRequest> requests;
  std::vector<ScheduledRun*> entries;
  for (ScheduledRun& entry : scheduled_) {
    if (!entry.decodes()) continue;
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
    add_draft(*entries[index], draft);
  }
}

// The drafter may still be running, so the drafts are named by where they will be.
void Scheduler::add_model_drafts() {
  const StepLimits& limits = options_.limits;
  int64_t spare_draws = limits.verified_tokens();
  for (const ScheduledRun& entry : scheduled_) spare_draws -= std::ssize(entry.run.draws);
  for (ScheduledRun& entry : scheduled_) {
    const auto row = drafter_rows_.find(entry.sequence->id());
    if (row == drafter_rows_.end() || spare_draws <= 0) continue;
    Draft draft(
        entry.sequence->draft_request(std::min({drafted_tokens_, spare_tokens_, spare_draws})).most_tokens);
    for (int64_t place = 0; int32_t & token : draft) token = ~limits.draft_index(row->second, place++);
    add_draft(entry, draft);
    spare_draws -= std::ssize(entry.sequence->draft());
  }
}

void Scheduler::order_drafts() {
  const int64_t running = std::ssize(queue_.running());
  const bool holds_back = policy_->adapts() && is_busy_with_prompts();
  drafted_tokens_ = policy_->next_length(running, holds_back ? 0 : options_.limits.longest_draft(running));
  for (auto& [sequence, run] : scheduled_) sequence->order_draft(drafted_tokens_, run);
}

// To draft at all, the drafter's whole layer must run over every token of the step. And a prompt that goes on
// may leave the next step no room for drafts.
bool Scheduler::is_busy_with_prompts() const {
  constexpr int64_t kTokensWorthADraft = 256;
  const int64_t tokens = options_.limits.shared_tokens() - spare_tokens_;
  return tokens > kTokensWorthADraft * std::ssize(scheduled_) ||
         std::ranges::any_of(scheduled_, [](const ScheduledRun& entry) { return entry.run.draws.empty(); });
}

void Scheduler::add_draft(ScheduledRun& entry, const Draft& draft) {
  entry.sequence->add_draft(draft, entry.run);
  spare_tokens_ -= std::ssize(entry.sequence->draft());
}

void Scheduler::learn_drafts(Runner& runner) {
  if (std::ranges::none_of(runs_, &SequenceRun::has_draft)) return;
  const std::span<const int32_t> drafts = runner.drafts();
  for (const ScheduledRun& entry : scheduled_) entry.sequence->learn_draft(drafts);
}

void Scheduler::launch_scheduled(Runner& runner) {
  std::stable_partition(scheduled_.begin(), scheduled_.end(),
                        [](const auto& entry) { return entry.run.is_short(); });
  runs_.clear();
  for (int64_t spare_cuts = options_.limits.cuts(); auto& [sequence, run] : scheduled_) {
    sequence->seal(run, spare_cuts);
    spare_cuts -= std::ssize(run.slot.cuts);
    runs_.push_back(run);
  }
  runner.forward(runs_);
  if (policy_) learn_drafts(runner);

  drafter_rows_.clear();
  std::vector<Claim>& claims = open_steps_.emplace_back();
  adjusts_logits_ = sampling_needs_draws_ = false;
  int64_t first_draw = 0;
  for (const auto& [sequence, run] : scheduled_) {
    claims.push_back(
        {sequence->id(), std::ssize(run.scoring.tokens), std::ssize(run.draws), run.tokens_to_draft() > 0});
    if (claims.back().drafts) drafter_rows_.emplace(sequence->id(), drafter_rows_.size());
    sequence->note_launch(run, first_draw);
    first_draw += std::ssize(run.draws);
    adjusts_logits_ |= !run.draws.empty() && sequence->adjusts_logits();
    sampling_needs_draws_ |= sequence->reads_own_tokens();
    if (sequence->is_full()) stop_running(*sequence);
  }
}

void Scheduler::stop_running(Sequence& sequence) {
  if (!queue_.remove_running(sequence)) return;
  sequence.stop();
  if (drafter_) drafter_->forget(sequence.id());
  drafter_rows_.erase(sequence.id());
}

std::optional<RequestOutput> Scheduler::receive(Sequence& sequence, const SampledTokens& scored,
                                                SampledTokens draws) {
  if (has_failed(scored)) return RequestOutput::failed(sequence.id(), kNotFinite);
  for (const LogprobReport& report : scored.reports) sequence.receive_score(report);
  if (draws.tokens.empty()) return std::nullopt;
  RequestOutput output = receive_draw(sequence, take_first(draws, 1));
  if (!draws.tokens.empty()) verify_draft(sequence, draws, output);
  return output;
}

RequestOutput Scheduler::receive_draw(Sequence& sequence, const SampledTokens& draw) {
  if (has_failed(draw)) return RequestOutput::failed(sequence.id(), kNotFinite);
  ++totals_.output_tokens;
  return sequence.receive_draw(draw.tokens.front(), draw.reports.data());
}

void Scheduler::verify_draft(Sequence& sequence, SampledTokens draws, RequestOutput& output) {
  ++totals_.drafts;
  totals_.draft_tokens += std::ssize(sequence.draft());
  for (size_t place = 0; const int32_t drafted : sequence.draft()) {
    if (output.finish_reason) break;
    const bool is_right = output.tokens.back() == drafted;
    if (policy_) policy_->note_verdict(place, is_right);
    if (!is_right) break;
    ++totals_.accepted_tokens[place++];
    sequence.accept_drafted_token();
    output.append(receive_draw(sequence, take_first(draws, 1)));
  }
  sequence.drop_draft();
}

}  // namespace nybble
