#include "nybble/state/sequence_slot.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace nybble {
namespace {

// A request may part from this one anywhere in a reply, as when a tool call is written back differently. With
// snapshots this far apart it loses at most a 32nd of what they share, and never much.
constexpr int64_t kPagesForEachLostPage = 32;
constexpr int64_t kMostPagesApart = 16;

int64_t pages_apart(int64_t page) {
  return std::clamp<int64_t>(page / kPagesForEachLostPage, 1, kMostPagesApart);
}

}  // namespace

SequenceSlot::SequenceSlot(StatePools& pools, std::span<const PrefixId> prefixes)
    : slots_(&pools.slots()),
      page_tokens_(pools.layout().page_tokens()),
      position_(std::ssize(prefixes) * page_tokens_),
      last_page_(std::ssize(prefixes)) {
  if (!prefixes.empty()) {
    source_ = slots_->find(prefixes.back());
    slots_->share(source_);  // first, or the next line could evict it
    slots_->favour(source_);
  }
  slot_ = slots_->take();
}

// A run that has begun and not finished was never launched, so what it left is not published.
SequenceSlot::~SequenceSlot() {
  for (const Snapshot& snapshot : left_) {
    if (snapshot.slot != source_) slots_->give_back(snapshot.slot);
  }
  for (const Snapshot& snapshot : unpublished_) slots_->give_back(snapshot.slot);
  if (source_ != kNoBlock && source_ != slot_) slots_->give_back(source_);
  slots_->give_back(slot_);
}

void SequenceSlot::expect_resumption(int64_t tokens) { expected_.push_back(tokens / page_tokens_); }

bool SequenceSlot::is_worth_a_snapshot(int64_t tokens) const { return tokens / page_tokens_ > due_page(); }

// The state stops at a boundary if the token before it runs without a draft.
int64_t SequenceSlot::longest_draft(int64_t position) const {
  if (expected_.empty()) return std::numeric_limits<int64_t>::max();
  const int64_t boundary = std::max(due_page(), position / page_tokens_ + 1) * page_tokens_;
  return std::max<int64_t>(boundary - position - 2, 0);
}

SlotUse SequenceSlot::begin_run(int64_t first, int64_t end, bool has_draft,
                                std::span<const PrefixId> prefixes, int64_t most_cuts) {
  cuts_.clear();
  const int64_t stopped_at = std::exchange(position_, has_draft ? first : end);
  if (!expected_.empty()) {
    // What the last run left can become a snapshot for nothing.
    const int64_t stopped_page = stopped_at / page_tokens_;
    if (stopped_at % page_tokens_ == 0 && source_ == slot_ &&
        (stopped_page >= due_page() || (stopped_page > last_page_ && is_expected(stopped_page)))) {
      move_on(stopped_page, prefixes);
    }
    // A cut costs more launches, so where nobody is expected only a long run gets one, if its end will not
    // do.
    const int64_t last = (position_ - 1) / page_tokens_;
    for (int64_t page = first / page_tokens_ + 1; page <= last && std::ssize(cuts_) < most_cuts; ++page) {
      const bool is_wanted =
          is_expected(page) || (page == position_ / page_tokens_ && page - last_page_ >= kMostPagesApart);
      if (is_wanted && move_on(page, prefixes)) cuts_.push_back({page * page_tokens_, left_.back().slot});
    }
  }
  return {slot_, source_, static_cast<int32_t>(first - stopped_at), cuts_};
}

// Unlike a page, a snapshot is written as its step runs, so it can serve only later ones.
void SequenceSlot::finish_run(std::span<const PrefixId> prefixes) {
  const bool is_left = !left_.empty() && left_.front().slot == source_;
  if (source_ != kNoBlock && source_ != slot_ && !is_left) slots_->give_back(source_);
  unpublished_.insert(unpublished_.end(), left_.begin(), left_.end());
  left_.clear();
  source_ = slot_;
  publish(prefixes);
}

void SequenceSlot::publish(std::span<const PrefixId> prefixes) {
  const auto unnamed = std::ranges::upper_bound(unpublished_, std::ssize(prefixes), {}, &Snapshot::page);
  for (const auto& [page, slot] : std::span(unpublished_.begin(), unnamed)) {
    if (!is_expected(page)) passing_ = prefixes[page - 1];
    slots_->publish(slot, prefixes[page - 1]);
    slots_->favour(slot);
    slots_->give_back(slot);
  }
  unpublished_.erase(unpublished_.begin(), unnamed);
}

bool SequenceSlot::is_expected(int64_t page) const { return std::ranges::count(expected_, page) > 0; }

int64_t SequenceSlot::due_page() const { return last_page_ + pages_apart(last_page_); }

bool SequenceSlot::move_on(int64_t page, std::span<const PrefixId> prefixes) {
  last_page_ = page;
  const bool is_cached = page <= std::ssize(prefixes) && slots_->find(prefixes[page - 1]) != kNoBlock;
  if (is_cached || slots_->available() == 0) return false;
  // Only the latest of those is likely to be used, and so a long reply does not push out other sequences'.
  if (!is_expected(page)) slots_->disfavour(std::exchange(passing_, kEmptyPrefix));
  left_.push_back({page, std::exchange(slot_, slots_->take())});
  return true;
}

}  // namespace nybble
