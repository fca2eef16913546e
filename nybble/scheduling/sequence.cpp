#include "nybble/scheduling/sequence.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

TokenLogprobs to_logprobs(const LogprobReport& report, int64_t places) {
  TokenLogprobs logprobs{report.logprob};
  for (int64_t place = 0; place < places; ++place) {
    logprobs.likeliest.emplace_back(report.top_tokens[place], report.top_logprobs[place]);
  }
  return logprobs;
}

}  // namespace

Sequence::Sequence(RequestId id, RequestId group, Request request, const SchedulerOptions& options)
    : id_(id),
      group_(group),
      options_(&options),
      request_(std::move(request)),
      bans_read_tokens_(request_.bans && request_.bans->reads_tokens()),
      prompt_length_(std::ssize(request_.prompt)),
      tokens_(std::move(request_.prompt)),
      known_(prompt_length_) {
  if (request_.grammar) mask_writer_.emplace(request_, prompt_length_);
}

std::optional<CachedPrefix> Sequence::find_start(const StatePools& pools, int64_t spare_pages) const {
  const int64_t needless = unscored_tokens() > 0 ? scored_ : known_ - 1;
  CachedPrefix prefix =
      pools.find(std::span(tokens_).first(needless + pools.layout().lookahead()), request_.cache_scope);
  const int64_t position = std::ssize(prefix.pages) * pools.layout().page_tokens();
  if (!pools.has_room(prefix, reach(position), spare_pages)) return std::nullopt;
  return prefix;
}

void Sequence::start(CachedPrefix prefix, StatePools& pools) {
  const int64_t matched_tokens = prefix.matched_pages * pools.layout().page_tokens();
  scheduled_ = std::ssize(prefix.pages) * pools.layout().page_tokens();
  state_ = std::make_unique<SequenceState>(pools, std::move(prefix), reach(scheduled_));
  if (options_->caches_prefixes) state_->expect_resumptions(resumptions(matched_tokens));
  if (cached_prompt_tokens_) return;

  cached_prompt_tokens_ = scheduled_;
  started_at_ = std::chrono::steady_clock::now();
  // Not sooner, so that a long queue takes little memory.
  for (const AdjustedToken& bias : std::exchange(request_.biases, {})) adjustment_of(bias.token) = bias;
  if (request_.penalties.repetition == 1) return;
  for (const int32_t token : tokens_) adjustment_of(token).outputs = 0;
}

void Sequence::stop() {
  publish_pages(scheduled_);
  // The pages that it still holds are kept longest, so they must be its last window and not a whole chunk.
  state_->slide_to(scheduled_ - 1);
  state_.reset();
}

SequenceRun Sequence::schedule(int64_t most_tokens) {
  const int64_t first = scheduled_;
  scheduled_ = std::min(std::ssize(tokens_), first + most_tokens);
  // A step that only decodes writes its rows inside attention, too late for its other runs. So the page that
  // a lone token fills is offered only from the next step on.
  publish_pages(scheduled_ == first + 1 ? first : scheduled_);
  draws_.clear();
  if (scheduled_ == std::ssize(tokens_)) add_draw(scheduled_);
  SequenceRun run{std::span(tokens_).subspan(first, scheduled_ - first), first, state_->tables(), draws_};
  if (const int64_t rows = std::min(unscored_tokens(), scheduled_ - scored_); rows > 0) {
    run.scoring = {scored_ - first, std::span(tokens_).subspan(scored_ + 1, rows),
                   request_.prompt_logprobs.value_or(0)};
    scored_ += rows;
  }
  return run;
}

// A step gives one token more than it accepts.
DraftRequest Sequence::draft_request(int64_t most_tokens) const {
  return {id_, tokens_,
          std::min({most_tokens, request_.final_length - known_ - 1, state_->longest_draft(known_ - 1)})};
}

void Sequence::add_draft(const Draft& draft, SequenceRun& run) {
  int64_t length = std::ssize(draft);
  while (length > 0 && !state_->can_grow({known_ + length, known_ + length})) --length;
  if (length == 0) return;
  state_->grow({known_ + length, known_ + length});
  drafted_run_ = {tokens_.back()};
  for (const int32_t token : std::span(draft).first(length)) {
    add_draw(known_ + std::ssize(drafted_run_));
    drafted_run_.push_back(token);
  }
  run.tokens = drafted_run_;
  run.draws = draws_;
}

void Sequence::learn_draft(std::span<const int32_t> drafts) {
  for (int32_t& token : drafted_run_) {
    if (token < 0) token = usable_token(drafts[~token - options_->limits.draws()]);
  }
}

void Sequence::order_draft(int64_t tokens, SequenceRun& run) {
  DraftOrder& order = run.drafting.emplace(DraftOrder{.sampling = request_.sampling});
  if (run.draws.empty()) {
    order.next_token = tokens_[scheduled_];
    return;
  }
  // This step gives a token, and so does the next, with or without a draft.
  if (tokens == 0 || std::ssize(tokens_) + 2 >= request_.final_length) return;
  const int64_t reach = run.end_position() + tokens - 1;
  if (reach > options_->max_model_len || !state_->can_grow({reach, reach})) return;
  state_->grow({reach, reach});
  order.tokens = static_cast<int32_t>(tokens);
}

void Sequence::seal(SequenceRun& run, int64_t most_cuts) {
  run.slot = state_->begin_run(run.first_position, run.end_position(), run.has_draft(), most_cuts);
}

void Sequence::note_launch(const SequenceRun& run, int64_t first_draw) {
  state_->finish_run();
  if (!run.draws.empty()) tokens_.push_back(~static_cast<int32_t>(first_draw));
}

bool Sequence::adjusts_logits() const {
  return request_.penalties.any() || !adjusted_tokens_.empty() || request_.bans || mask_writer_ ||
         std::ssize(tokens_) <= request_.least_length;
}

void Sequence::append_adjustments(std::vector<DrawAdjustment>& adjustments) {
  const int64_t length = std::ssize(tokens_) - 1;  // without the placeholder of these draws
  banned_.resize(draws_.size());
  for (size_t draw = 0; draw < draws_.size(); ++draw) {
    const std::span<const int32_t> drafted = draft().first(draw);
    banned_[draw] = banned_after(length, drafted);
    // A step with a draft waits for the one before it, so a draw never has both.
    const std::span<const int32_t> unseen = std::span(tokens_).subspan(known_, length - known_);
    adjustments.push_back({request_.penalties, adjusted_tokens_, draw > 0 ? drafted : unseen, banned_[draw]});
  }
  if (!mask_writer_ || draws_.empty()) return;
  mask_writer_->expect_draft(draft());
  adjustments[adjustments.size() - draws_.size()].mask_writer = &*mask_writer_;
}

void Sequence::receive_score(const LogprobReport& report) {
  prompt_logprobs_.push_back(
      to_logprobs(report, std::min<int64_t>(request_.prompt_logprobs.value_or(0), options_->vocabulary)));
}

RequestOutput Sequence::receive_draw(int32_t token, const LogprobReport* report) {
  if (mask_writer_) {
    if (const auto& failure = mask_writer_->failure()) return RequestOutput::failed(id_, *failure);
    mask_writer_->note_output(token);
  }
  tokens_[known_++] = token;
  if (request_.penalties.any()) adjustment_of(token).count_output();

  RequestOutput output{.request = id_,
                       .tokens = {token},
                       .prompt_logprobs = std::exchange(prompt_logprobs_, {}),
                       .cached_tokens = cached_prompt_tokens_.value_or(0),
                       .started_at = started_at_};
  if (const int64_t places = request_.sampling.top_logprobs; places >= 0) {
    output.logprobs = {to_logprobs(*report, std::min(places, options_->vocabulary))};
  }
  if (std::ranges::find(request_.stop_tokens, token) != request_.stop_tokens.end()) {
    output.finish_reason = FinishReason::kStop;
  } else if (known_ == request_.final_length) {
    output.finish_reason = FinishReason::kLength;
  }
  return output;
}

void Sequence::accept_drafted_token() {
  ++scheduled_;
  tokens_.push_back(kNoToken);
}

void Sequence::drop_draft() {
  drafted_run_.clear();
  state_->shorten(scheduled_);
}

Reach Sequence::reach(int64_t position) const {
  return {std::ssize(tokens_), std::min(std::ssize(tokens_), position + options_->limits.tokens)};
}

// A chat's messages end in the tokens that would end a reply. Its first has the system prompt and the tools.
// A later turn may not repeat what opens the reply after its last, such as the start of a reasoning block.
Resumptions Sequence::resumptions(int64_t shared_tokens) const {
  constexpr int64_t kUsualOpening = 8;
  constexpr int64_t kLongestOpening = 64;
  const auto ends_message = [&](int32_t token) {
    return std::ranges::count(options_->end_tokens, token) + std::ranges::count(request_.stop_tokens, token) >
           0;
  };
  const auto prompt = std::span(tokens_).first(prompt_length_);
  const int64_t first_end = std::ranges::find_if(prompt, ends_message) - prompt.begin() + 1;
  const int64_t last_end = prompt.rend() - std::find_if(prompt.rbegin(), prompt.rend(), ends_message);
  const int64_t opening = prompt_length_ - last_end;
  const bool is_chat = last_end > 0 && opening <= kLongestOpening;
  const int64_t repeated = prompt_length_ - std::max(is_chat ? opening : 0, kUsualOpening);
  // Earlier replies that open as this one does keep their reasoning only until the user next asks.
  int64_t since_first_opening = 0;
  if (is_chat && opening > 1) {
    // From the end token on, without the last one, which may have merged with what followed it.
    const auto marker = prompt.subspan(last_end - 1, opening);
    since_first_opening =
        marker.begin() - std::search(prompt.begin(), prompt.end(), marker.begin(), marker.end());
  }
  return {.shared = shared_tokens,
          .first_message = first_end < last_end ? first_end : 0,
          .settled = std::max<int64_t>(repeated - since_first_opening, 0),
          .repeated = std::max<int64_t>(repeated, 0),
          .prompt = prompt_length_};
}

void Sequence::publish_pages(int64_t length) {
  if (!options_->caches_prefixes) return;
  state_->publish(std::span(tokens_).first(known_), length, request_.cache_scope);
}

void Sequence::add_draw(int64_t position) {
  draws_.emplace_back(request_.sampling).seed = random_bits(request_.sampling.seed, position);
}

std::vector<int32_t> Sequence::banned_after(int64_t length, std::span<const int32_t> drafted) const {
  const int64_t position = length + std::ssize(drafted);
  std::vector<int32_t> banned;
  if (position < request_.least_length && !mask_writer_) banned = request_.stop_tokens;
  if (request_.bans) {
    std::vector<int32_t> tokens;
    if (bans_read_tokens_) {
      tokens.assign(tokens_.begin(), tokens_.begin() + length);
      tokens.insert(tokens.end(), drafted.begin(), drafted.end());
    }
    request_.bans->append_banned(tokens, position - prompt_length_, banned);
  }
  std::erase_if(banned, [&](int32_t token) { return token < 0 || token >= options_->vocabulary; });
  std::ranges::sort(banned);
  banned.erase(std::unique(banned.begin(), banned.end()), banned.end());
  return banned;
}

int64_t Sequence::unscored_tokens() const {
  return request_.prompt_logprobs ? prompt_length_ - 1 - scored_ : 0;
}

AdjustedToken& Sequence::adjustment_of(int32_t token) {
  const auto [entry, is_new] = adjustment_index_.try_emplace(token, adjusted_tokens_.size());
  if (is_new) adjusted_tokens_.push_back({token});
  return adjusted_tokens_[entry->second];
}

}  // namespace nybble
