#include "nybble/state/sequence_state.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace nybble {
namespace {

void mark_as_used(BlockPool& pool, PrefixId prefix) {
  const int32_t block = pool.find(prefix);
  if (block == kNoBlock) return;
  pool.share(block);
  pool.favour(block);
  pool.give_back(block);
}

}  // namespace

SequenceState::SequenceState(StatePools& pools, CachedPrefix prefix, Reach reach)
    : pools_(&pools), layout_(&pools.layout()), published_(std::move(prefix.pages)) {
  const int64_t cached = std::ssize(published_);
  // Everything is shared before anything is taken, which could evict it.
  for (size_t table = 0; table < pools.tables(); ++table) {
    BlockPool& pool = pools.pages(table);
    const PageRange shared = pools.pages_to_resume(table, cached);
    PageTable& pages = tables_.emplace_back(shared.end, kNoBlock);
    for (int64_t page = first_held_.emplace_back(shared.first); page < shared.end; ++page) {
      pool.share(pages[page] = pool.find(pools.name_of_page(table, page, published_)));
    }
  }
  if (pools.has_slots()) slot_.emplace(pools, published_);
  grow(reach);
}

// The last window is where a conversation goes on. It may have slid past the last prefix that was published.
SequenceState::~SequenceState() {
  for (size_t table = 0; table < tables_.size(); ++table) {
    if (table > 0) {
      const PageRange needed = pools_->pages_to_resume(table, std::ssize(published_));
      for (int64_t page = needed.first; page < std::min(needed.end, first_held_[table]); ++page)
        mark_as_used(pools_->pages(table), pools_->name_of_page(table, page, published_));
      for (const int32_t page : std::span(tables_[table]).subspan(first_held_[table]))
        pools_->pages(table).favour(page);
    }
    give_back_pages(table, first_held_[table]);
  }
}

int64_t SequenceState::missing_pages(size_t table, Reach reach) const {
  return std::max<int64_t>(layout_->pages_for(reach.of(table), table) - std::ssize(tables_[table]), 0);
}

void SequenceState::grow(Reach reach) {
  for (size_t table = 0; table < tables_.size(); ++table) {
    for (int64_t missing = missing_pages(table, reach); missing > 0; --missing) {
      tables_[table].push_back(pools_->pages(table).take());
    }
  }
}

bool SequenceState::can_grow(Reach reach) const {
  return pools_->can_take([&](size_t table) { return missing_pages(table, reach); });
}

void SequenceState::shorten(int64_t length) {
  for (size_t table = 0; table < tables_.size(); ++table)
    give_back_pages(table, layout_->pages_for(length, table));
}

// It keeps the window of the page's first token, which is what a hit that ends there needs.
void SequenceState::slide_to(int64_t position) {
  for (size_t table = 1; table < tables_.size(); ++table) {
    const int64_t first_read = layout_->first_page_read(table, position);
    for (int64_t& page = first_held_[table]; page < first_read; ++page) {
      const int32_t block = std::exchange(tables_[table][page], kNoBlock);
      // The request that comes may part from this one a few tokens sooner.
      const auto is_needed_at = [&](int64_t end) {
        const auto needs = [&](int64_t prefixes) {
          const PageRange needed = pools_->pages_to_resume(table, prefixes);
          return page >= needed.first && page < needed.end;
        };
        return needs(end) || needs(std::max<int64_t>(end - 1, 0));
      };
      if (std::ranges::any_of(resumptions_, is_needed_at)) pools_->pages(table).favour(block);
      pools_->pages(table).give_back(block);
    }
  }
}

void SequenceState::publish(std::span<const int32_t> tokens, int64_t length, std::string_view scope) {
  const int64_t page_tokens = layout_->page_tokens();
  const int64_t named = std::min(length, std::ssize(tokens) - layout_->lookahead());
  for (int64_t page = std::ssize(published_); (page + 1) * page_tokens <= named; ++page) {
    const PrefixId parent = page == 0 ? kEmptyPrefix : published_.back();
    published_.push_back(pools_->prefixes().add(
        parent, tokens.subspan(page * page_tokens, page_tokens + layout_->lookahead()), scope));
    for (size_t table = 0; table < tables_.size(); ++table) {
      const PageRange needed = pools_->pages_to_resume(table, page + 1);
      const int64_t first_new = pools_->pages_to_resume(table, page).end;
      for (int64_t part = std::max({first_new, needed.first, first_held_[table]}); part < needed.end; ++part)
        pools_->pages(table).publish(tables_[table][part], pools_->name_of_page(table, part, published_));
    }
  }
  if (slot_) slot_->publish(published_);
}

void SequenceState::expect_resumptions(const Resumptions& resumptions) {
  for (const int64_t tokens : {resumptions.shared, resumptions.prompt - 1})
    resumptions_.push_back(tokens / layout_->page_tokens());
  if (!slot_) return;
  if (slot_->is_worth_a_snapshot(resumptions.shared)) slot_->expect_resumption(resumptions.shared);
  for (const int64_t same : {resumptions.first_message, resumptions.settled, resumptions.repeated}) {
    const int64_t tokens = std::max<int64_t>(same - layout_->lookahead(), 0);
    slot_->expect_resumption(tokens);
    // One that it starts beyond counts as used, or the snapshots of a chat's own turns would push it out.
    const int64_t pages = tokens / layout_->page_tokens();
    if (pages > 0 && pages <= std::ssize(published_)) mark_as_used(pools_->slots(), published_[pages - 1]);
  }
}

int64_t SequenceState::longest_draft(int64_t position) const {
  return slot_ ? slot_->longest_draft(position) : std::numeric_limits<int64_t>::max();
}

SlotUse SequenceState::begin_run(int64_t first, int64_t end, bool has_draft, int64_t most_cuts) {
  return slot_ ? slot_->begin_run(first, end, has_draft, published_, most_cuts) : SlotUse{};
}

void SequenceState::finish_run() {
  if (slot_) slot_->finish_run(published_);
}

// The last first: a page cannot be found without those before it, so it should be evicted before them.
void SequenceState::give_back_pages(size_t table, int64_t kept) {
  for (PageTable& pages = tables_[table]; std::ssize(pages) > kept; pages.pop_back()) {
    pools_->pages(table).give_back(pages.back());
  }
}

}  // namespace nybble
