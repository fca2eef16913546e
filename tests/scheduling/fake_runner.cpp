#include "tests/scheduling/fake_runner.h"

#include <set>

#include "nybble/core/error.h"

namespace nybble::test {
namespace {

constexpr int64_t kMaskWords = TokenMask::words_for(kFakeVocabulary);

using Adjustments = std::map<int32_t, AdjustedToken>;

uint64_t hash(std::span<const int32_t> tokens, uint64_t seed) {
  for (const int32_t token : tokens) seed = random_bits(seed, token);
  return seed;
}

int32_t draw(std::span<const int32_t> history, uint64_t seed, const Adjustments& adjustments,
             std::span<const int32_t> banned, TokenMask mask) {
  seed = hash(banned, seed);
  for (const auto& [token, entry] : adjustments) {
    seed = hash(std::array{token, entry.outputs, static_cast<int32_t>(entry.bias)}, seed);
  }
  std::vector<int32_t> allowed;
  for (int32_t token = 0; token < kFakeVocabulary; ++token) {
    if (mask.allows(token)) allowed.push_back(token);
  }
  return allowed.at(hash(history, seed) % allowed.size());
}

// From a new matcher, and with no thought of a minimum length that could outlast the grammar.
std::array<uint32_t, kMaskWords> mask_after(std::span<const int32_t> outputs, const Request& request) {
  std::array<uint32_t, kMaskWords> mask = {~0U, ~0U};
  if (!request.grammar) return mask;
  const std::unique_ptr<Matcher> matcher = request.grammar->start();
  for (const int32_t token : outputs) matcher->consume(token);
  matcher->write_mask(mask);
  const bool is_short = std::ssize(request.prompt) + std::ssize(outputs) < request.least_length;
  for (const int32_t token : request.stop_tokens) {
    if (matcher->is_complete()) mask[token / 32] |= 1U << (token % 32);
    if (is_short) mask[token / 32] &= ~(1U << (token % 32));
  }
  return mask;
}

std::vector<int32_t> banned_after(std::span<const int32_t> history, const Request& request) {
  std::vector<int32_t> banned;
  if (std::ssize(history) < request.least_length && !request.grammar) banned = request.stop_tokens;
  if (request.bans)
    request.bans->append_banned(history, std::ssize(history) - std::ssize(request.prompt), banned);
  const std::set<int32_t> distinct(banned.begin(), banned.end());
  return {distinct.begin(), distinct.lower_bound(kFakeVocabulary)};
}

float score(std::span<const int32_t> history, int32_t token) {
  return -static_cast<float>(hash(history, token) % 1000);
}

}  // namespace

StatePools pools_of(int64_t pages) { return {StateLayout(), {{pages}}}; }

bool launch_step(Scheduler& scheduler, Runner& runner) {
  if (!scheduler.launch_forward(runner)) return false;
  scheduler.launch_sampling(runner);
  return true;
}

// In a device's order: all rows are written before any run reads.
void FakeRunner::forward(std::span<const SequenceRun> runs) {
  EXPECT_LT(open_.size(), overlaps_ ? 2 : 1);
  EXPECT_TRUE(std::ranges::is_partitioned(runs, &SequenceRun::is_short));
  expect_no_shared_write(runs);
  if (runs.front().drafting && std::ranges::any_of(runs, &SequenceRun::has_draft)) {
    int64_t draws = 0;
    for (const SequenceRun& run : runs) draws += std::ssize(run.draws);
    EXPECT_LE(draws, limits.verified_tokens());
  }
  run_lengths.clear();
  for (const SequenceRun& run : runs) {
    run_lengths.push_back(std::ssize(run.tokens));
    for (int64_t position = run.first_position; const int32_t token : run.tokens) {
      for (size_t table = 0; table < run.tables.size(); ++table) row(run, table, position) = resolve(token);
      ++position;
    }
  }
  Step& step = open_.emplace_back();
  for (const SequenceRun& run : runs) {
    const std::vector<int32_t> history = read_history(run);
    if (layout_.slot_bytes() > 0) advance_slot(run, history);
    for (int64_t length = run.first_position + run.scoring.first_row;
         const int32_t token : run.scoring.tokens) {
      step.scored.tokens.push_back(token);
      step.scored.reports.push_back({score(std::span(history).first(++length), token)});
    }
    if (run.drafting)
      ordered_.push_back({run, {run.tables.begin(), run.tables.end()}, history, pending_.size()});
    for (auto end = history.end() - std::ssize(run.draws); const SamplingRow& sampling : run.draws) {
      pending_.push_back({{history.begin(), ++end}, sampling.seed});
    }
  }
}

void FakeRunner::sample(std::span<const DrawAdjustment> adjustments) {
  ASSERT_THAT(adjustments.size(), testing::AnyOf(0, pending_.size()));
  Sampled& draws = open_.back().draws;
  masks_.write(adjustments, kFakeVocabulary);
  for (const auto& [history, seed] : std::exchange(pending_, {})) {
    const DrawAdjustment given = adjustments.empty() ? DrawAdjustment{} : adjustments[draws.tokens.size()];
    Adjustments entries;
    for (const AdjustedToken& entry : given.tokens) entries[entry.token] = entry;
    for (const int32_t token : given.uncounted) {
      if (given.penalties.any()) entries[token < 0 ? latest_draws_.at(~token) : token].count_output();
    }
    const int32_t index = adjustments.empty() ? -1 : masks_.index_of(draws.tokens.size());
    const TokenMask mask{index < 0 ? nullptr : &masks_.words().at(index * kMaskWords)};
    int32_t token = forced_token.value_or(draw(history, seed, entries, given.banned, mask));
    if (first_bad_draw && std::ssize(draws.tokens) >= *first_bad_draw) token = kNoToken;
    draws.tokens.push_back(token);
    draws.reports.push_back({score(history, token)});
  }
  latest_draws_ = draws.tokens;
  run_drafter();
}

int32_t FakeRunner::resolve(int32_t token) const {
  if (token >= 0) return token;
  return ~token < std::ssize(latest_draws_) ? latest_draws_[~token] : drafts_.at(~token - limits.draws());
}

void FakeRunner::run_drafter() {
  std::vector<OrderedRun> ordered = std::exchange(ordered_, {});
  for (auto& [run, tables, history, first_draw] : ordered) {
    run.tables = tables;
    const auto draws = std::span(latest_draws_).subspan(first_draw, run.draws.size());
    std::vector<int32_t> tokens = history;
    tokens.resize(history.size() + 1 - draws.size(), run.drafting.value().next_token);
    tokens.insert(tokens.end(), draws.begin(), draws.end());
    for (size_t table = 0; table < tables.size(); ++table) {
      for (int64_t position = run.first_position; position < run.end_position(); ++position)
        drafter_row(run, table, position) = tokens[position + 1];
    }
    tokens.resize(std::ranges::mismatch(history, tokens).in2 - tokens.begin() + 1);
    history = tokens;
  }
  for (int64_t row = 0; const OrderedRun& entry : ordered) {
    if (entry.run.tokens_to_draft() > 0) draft(entry.run, entry.history, row++);
  }
}

void FakeRunner::draft(const SequenceRun& run, std::vector<int32_t> tokens, int64_t row) {
  require(row < limits.drafter_rows(), "more runs draft than there are rows for");
  drafts_.resize(limits.draft_tokens * limits.drafter_rows());
  for (int64_t place = 0; place < run.tokens_to_draft(); ++place) {
    const int64_t last = std::ssize(tokens) - 2;
    for (size_t table = 0; table < run.tables.size(); ++table) {
      if (place > 0) drafter_row(run, table, last) = tokens.back();
      const int64_t window = layout_.tables()[table].window;
      for (int64_t position = window == 0 ? 0 : std::max<int64_t>(last - window + 1, 0); position <= last;
           ++position)
        require(drafter_row(run, table, position) == tokens[position + 1], "the drafter has a stale row at ",
                position);
    }
    const int32_t token =
        draw(tokens, random_bits(run.drafting.value().sampling.seed, tokens.size()), {}, {}, {});
    tokens.push_back(hash(tokens, 1) % wrong_draft_period == 0 ? (token + 1) % kFakeVocabulary : token);
    drafts_.at(limits.draft_index(row, place) - limits.draws()) = tokens.back();
  }
}

StepResult FakeRunner::wait() {
  require(!fails, "the device failed");
  finished_ = std::move(open_.front());
  open_.pop_front();
  return {{finished_.draws.tokens, finished_.draws.reports},
          {finished_.scored.tokens, finished_.scored.reports}};
}

FakeRunner::Page FakeRunner::page_at(const SequenceRun& run, size_t table, int64_t position) const {
  const int32_t page = run.tables[table].at(position / layout_.page_tokens(table));
  require(page != kNoBlock, "a run needs a page that was freed");
  return {layout_.pools_pages() ? 0 : table, page};
}

int32_t& FakeRunner::row(const SequenceRun& run, size_t table, int64_t position) {
  return rows_[{page_at(run, table, position), position % layout_.page_tokens(table)}];
}

int32_t& FakeRunner::drafter_row(const SequenceRun& run, size_t table, int64_t position) {
  return drafter_rows_[{page_at(run, table, position), position % layout_.page_tokens(table)}];
}

// Another run may read a page in the step that fills it, but only at the same positions, and not if the step
// only decodes.
void FakeRunner::expect_no_shared_write(std::span<const SequenceRun> runs) const {
  std::set<Page> pages;
  std::set<int32_t> slots;
  for (const SequenceRun& run : runs) {
    std::set<Page> own;
    for (size_t table = 0; table < run.tables.size(); ++table) {
      for (int64_t position = run.first_position; position < run.end_position(); ++position)
        own.insert(page_at(run, table, position));
    }
    for (const Page& page : own) EXPECT_TRUE(pages.insert(page).second) << "two runs write one page";
    for (const SlotCut& cut : run.slot.cuts) EXPECT_TRUE(slots.insert(cut.slot).second);
    EXPECT_TRUE(run.slot.slot == kNoBlock || slots.insert(run.slot.slot).second) << "two runs write one slot";
  }
  const bool only_decodes =
      std::ranges::all_of(runs, [](const SequenceRun& run) { return run.tokens.size() == 1; });
  for (const SequenceRun& run : runs) {
    if (only_decodes && run.first_position >= layout_.page_tokens()) {
      const int64_t in_page_before = run.first_position - layout_.page_tokens();
      EXPECT_FALSE(pages.contains(page_at(run, 0, in_page_before))) << "a token needs another's new row";
    }
    EXPECT_TRUE(run.slot.source == (run.slot.cuts.empty() ? run.slot.slot : run.slot.cuts.front().slot) ||
                !slots.contains(run.slot.source))
        << "a shared slot is written";
  }
}

std::vector<int32_t> FakeRunner::read_history(const SequenceRun& run) {
  std::vector<int32_t> history(run.end_position());
  for (int64_t position = 0; int32_t & token : history) token = row(run, 0, position++);
  for (size_t table = 1; table < run.tables.size(); ++table) {
    const int64_t first = std::max<int64_t>(run.first_position - layout_.tables()[table].window + 1, 0);
    for (int64_t position = first; position < run.end_position(); ++position) {
      require(row(run, table, position) == history[position], "a window holds another's token at ", position);
    }
  }
  return history;
}

void FakeRunner::advance_slot(const SequenceRun& run, std::span<const int32_t> history) {
  FakeSlot slot = run.slot.source == kNoBlock ? FakeSlot{} : slots_.at(run.slot.source);
  require(run.slot.replayed_tokens <= std::ssize(slot.saved), "more tokens are replayed than were saved");
  slot.hash = hash(std::span(slot.saved).first(run.slot.replayed_tokens), slot.hash);
  EXPECT_EQ(slot.hash, hash(history.first(run.first_position), 0))
      << "the slot is not that of the run's past";
  const std::span<const int32_t> inputs = history.subspan(run.first_position);
  for (int64_t earlier = run.first_position; const SlotCut& cut : run.slot.cuts) {
    EXPECT_TRUE(!run.is_short() && std::exchange(earlier, cut.position) < cut.position &&
                cut.position < run.end_position());
    slots_[cut.slot] = {hash(history.first(cut.position), 0)};
  }
  slots_[run.slot.slot] = run.has_draft() ? FakeSlot{slot.hash, {inputs.begin(), inputs.end()}}
                                          : FakeSlot{hash(inputs, slot.hash)};
}

Request request_of(int64_t prompt_length, int64_t max_tokens, uint64_t seed) {
  Request request{.prompt = {}, .final_length = prompt_length + max_tokens, .sampling = {.seed = seed}};
  for (int64_t position = 0; position < prompt_length; ++position) {
    request.prompt.push_back(static_cast<int32_t>(random_bits(seed, position) % kFakeVocabulary));
  }
  return request;
}

RequestOutput output_alone(const Request& request) {
  RequestOutput output;
  Adjustments adjustments;
  for (const AdjustedToken& bias : request.biases) adjustments[bias.token] = bias;
  std::vector<int32_t> history;
  for (const int32_t token : request.prompt) {
    if (request.prompt_logprobs && !history.empty())
      output.prompt_logprobs.push_back({score(history, token)});
    if (request.penalties.repetition != 1) adjustments[token].outputs = 0;
    history.push_back(token);
  }
  while (!output.finish_reason) {
    const int32_t token = draw(history, random_bits(request.sampling.seed, history.size()), adjustments,
                               banned_after(history, request), {mask_after(output.tokens, request).data()});
    output.tokens.push_back(token);
    if (request.sampling.top_logprobs >= 0) output.logprobs.push_back({score(history, token)});
    if (request.penalties.any()) adjustments[token].count_output();
    history.push_back(token);
    if (std::ssize(history) == request.final_length) output.finish_reason = FinishReason::kLength;
    if (std::ranges::count(request.stop_tokens, token) > 0) output.finish_reason = FinishReason::kStop;
  }
  return output;
}

void expect_same_output(const RequestOutput& actual, const RequestOutput& expected) {
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(actual.logprobs, expected.logprobs);
  EXPECT_EQ(actual.prompt_logprobs, expected.prompt_logprobs);
  EXPECT_EQ(actual.finish_reason, expected.finish_reason);
}

}  // namespace nybble::test
