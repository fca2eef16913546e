#include "nybble/state/state_pools.h"

namespace nybble {

StatePools::StatePools(StateLayout layout, const StateCapacity& capacity)
    : layout_(std::move(layout)), slots_(capacity.slots) {
  pages_.emplace_back(capacity.pages.front(), [this](PrefixId prefix) { prefixes_.forget(prefix); });
  for (const int64_t pages : std::span(capacity.pages).subspan(1)) pages_.emplace_back(pages);
  if (layout_.pools_pages()) pages_[0].pool_with(pages_[1]);
}

PrefixId StatePools::name_of_page(size_t table, int64_t page, std::span<const PrefixId> prefixes) const {
  const int64_t parts = layout_.pages_for(layout_.page_tokens(), table);
  return prefixes[page / parts] * parts + page % parts;
}

PageRange StatePools::pages_to_resume(size_t table, int64_t prefixes) const {
  const int64_t position = prefixes * layout_.page_tokens();
  return {layout_.first_page_read(table, position), layout_.pages_for(position, table)};
}

CachedPrefix StatePools::find(std::span<const int32_t> tokens, std::string_view scope) const {
  CachedPrefix found;
  std::vector<int64_t> held_since(tables());  // each table has every page from this one on
  size_t served = 0;
  const size_t page_tokens = layout_.page_tokens();
  const size_t name_tokens = page_tokens + layout_.lookahead();
  for (PrefixId prefix = kEmptyPrefix; tokens.size() >= name_tokens; tokens = tokens.subspan(page_tokens)) {
    prefix = prefixes_.find(prefix, tokens.first(name_tokens), scope);
    if (prefix == kEmptyPrefix) break;
    found.pages.push_back(prefix);
    const int64_t end = ++found.matched_pages;
    bool serves = !has_slots() || slots_.find(prefix) != kNoBlock;
    for (size_t table = 1; table < tables(); ++table) {
      const PageRange needed = pages_to_resume(table, end);
      for (int64_t page = pages_to_resume(table, end - 1).end; page < needed.end; ++page) {
        if (pages_[table].find(name_of_page(table, page, found.pages)) == kNoBlock)
          held_since[table] = page + 1;
      }
      serves &= held_since[table] <= needed.first;
    }
    if (serves) served = found.pages.size();
  }
  found.pages.resize(served);
  return found;
}

bool StatePools::has_room(const CachedPrefix& prefix, Reach reach, int64_t spare_pages) const {
  const int64_t cached = std::ssize(prefix.pages);
  const auto is_idle = [](const BlockPool& pool, PrefixId id) { return pool.is_idle(pool.find(id)); };
  const auto missing = [&](size_t table) {
    const PageRange shared = pages_to_resume(table, cached);
    int64_t needed = layout_.pages_for(reach.all, table) - shared.end;
    for (int64_t page = shared.first; page < shared.end; ++page) {
      if (is_idle(pages_[table], name_of_page(table, page, prefix.pages))) ++needed;
    }
    // A later chunk holds a window beside its own pages, so room for the first one is not enough.
    const int64_t chunk_tokens = reach.step - cached * layout_.page_tokens();
    if (table > 0) needed = std::min(needed, layout_.window_pages(layout_.tables()[table], chunk_tokens));
    return needed + (table == 0 || layout_.pools_pages() ? spare_pages : 0);
  };
  if (!can_take(missing)) return false;
  return !has_slots() || slots_.available() >= (cached > 0 && is_idle(slots_, prefix.pages.back()) ? 2 : 1);
}

void StatePools::forget_prefixes() {
  prefixes_.clear();
  for (BlockPool& pool : pages_) pool.forget_prefixes();
  slots_.forget_prefixes();
}

}  // namespace nybble
