#include "nybble/state/layout.h"

#include <algorithm>
#include <array>
#include <set>

namespace nybble {

StateLayout::StateLayout(std::span<const StateKind> kinds, int64_t lookahead) : lookahead_(lookahead) {
  for (const StateKind& kind : kinds) {
    if (const auto* rows = std::get_if<Rows>(&kind)) page_tokens_ = std::max(page_tokens_, rows->page_tokens);
  }
  for (const StateKind& kind : kinds) {
    if (const auto* rows = std::get_if<Rows>(&kind)) {
      if (table_of(*rows) == tables_.size()) tables_.push_back({.window = rows->window});
      tables_[table_of(*rows)].page_bytes += page_bytes(*rows);
      rows_.push_back(*rows);
    } else {
      slot_bytes_ += std::get<Slot>(kind).padded_bytes();
    }
  }
  pools_pages_ = can_pool_pages();
}

// A window's page then takes as much as any other, so it must be nearly that size.
bool StateLayout::can_pool_pages() const {
  if (tables_.size() != 2 || is_compressed() || slot_bytes_ > 0) return false;
  std::array<std::multiset<int64_t>, 2> sizes;
  for (const Rows& rows : rows_) sizes.at(table_of(rows)).insert(page_bytes(rows));
  return std::ranges::includes(sizes[0], sizes[1]) && 4 * tables_[1].page_bytes >= 3 * tables_[0].page_bytes;
}

size_t StateLayout::table_of(const Rows& rows) const {
  return std::ranges::find(tables_, rows.window, &Table::window) - tables_.begin();
}

int64_t StateLayout::first_page_read(size_t table, int64_t position) const {
  const int64_t window = tables_[table].window;
  return window == 0 ? 0 : std::max<int64_t>(position / kPageTokens - pages_for(window - 1, table), 0);
}

int64_t StateLayout::bytes_per_sequence() const {
  int64_t total = slot_bytes_;
  for (size_t table = 1; table < tables_.size(); ++table)
    total += window_pages(tables_[table]) * memory_of_page(table);
  return total;
}

int64_t StateLayout::row_bytes_read(int64_t context) const {
  int64_t total = 0;
  for (const Rows& rows : rows_) {
    const int64_t seen = (rows.window == 0 ? context : std::min(context, rows.window)) / rows.ratio;
    total += (rows.most_read == 0 ? seen : std::min(seen, rows.most_read)) * rows.row_bytes;
  }
  return total;
}

StateCapacity StateLayout::capacity(int64_t pages, const StateLoad& load) const {
  const int64_t holders = load.sequences + load.cached_prefixes;
  StateCapacity capacity{.pages = {pages}, .slots = slot_bytes_ > 0 ? holders : 0};
  for (const Table& table : std::span(tables_).subspan(1)) {
    // A run of several tokens may end in one more page. A step's last prompt takes pages for a whole step.
    const int64_t needed = holders * (window_pages(table) + 1) + 2 * ceil_div(load.step_tokens, kPageTokens);
    // A large cache holds more conversations, and each needs its last window to go on. Beside compressed
    // rows, that share would take more than the context does.
    constexpr int64_t kPagesForEachWindowPage = 12;
    const int64_t share = is_compressed() ? 0 : pages / kPagesForEachWindowPage;
    capacity.pages.push_back(std::min(pages * (page_tokens_ / kPageTokens), std::max(needed, share)));
  }
  return capacity;
}

StateCapacity StateLayout::least_capacity(int64_t pages, const StateLoad& load) const {
  // capacity() counts two steps' pages, and a sequence alone takes one's.
  return capacity(pages, pools_pages_ ? StateLoad{1, ceil_div(load.step_tokens, 2)} : load);
}

int64_t StateLayout::bytes(const StateCapacity& capacity) const {
  int64_t total = (capacity.slots + kUnpooledSlots) * slot_bytes_;
  for (size_t table = 0; table < tables_.size(); ++table)
    total += capacity.pages[table] * memory_of_page(table);
  return total;
}

}  // namespace nybble
