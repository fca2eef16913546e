#pragma once

#include "nybble/state/block_pool.h"
#include "nybble/state/layout.h"

namespace nybble {

// What the cache has of a sequence's first tokens.
struct CachedPrefix {
  std::vector<PrefixId> pages = {};  // as far as every kind of state can serve
  int64_t matched_pages = 0;         // as far as the first table alone can
};

// How far a sequence needs pages, in tokens.
struct Reach {
  int64_t all = 0;   // without a window it takes them at once, so that a prompt is not read in vain
  int64_t step = 0;  // with one, only as the next step needs them

  [[nodiscard]] int64_t of(size_t table) const { return table == 0 ? all : step; }
};

struct PageRange {
  int64_t first = 0;
  int64_t end = 0;
};

// The blocks of every kind of state, and the prefix cache over them. A SequenceState takes its own.
class StatePools {
 public:
  StatePools(StateLayout layout, const StateCapacity& capacity);
  StatePools(const StatePools&) = delete;
  StatePools& operator=(const StatePools&) = delete;

  [[nodiscard]] const StateLayout& layout() const { return layout_; }
  [[nodiscard]] size_t tables() const { return pages_.size(); }
  [[nodiscard]] bool has_slots() const { return layout_.slot_bytes() > 0; }
  [[nodiscard]] BlockPool& pages(size_t table) { return pages_[table]; }
  [[nodiscard]] const BlockPool& pages(size_t table) const { return pages_[table]; }
  [[nodiscard]] BlockPool& slots() { return slots_; }
  [[nodiscard]] const BlockPool& slots() const { return slots_; }
  [[nodiscard]] PrefixIndex& prefixes() { return prefixes_; }

  // What a table's page is published as. `prefixes` reach past it; several short pages may lie in the last.
  [[nodiscard]] PrefixId name_of_page(size_t table, int64_t page, std::span<const PrefixId> prefixes) const;
  // The pages of a table that a sequence needs, to go on after `prefixes` pages of the first.
  [[nodiscard]] PageRange pages_to_resume(size_t table, int64_t prefixes) const;

  // A hit needs every page without a window, the last window of each other table, and a snapshot of the slot.
  [[nodiscard]] CachedPrefix find(std::span<const int32_t> tokens, std::string_view scope = {}) const;
  // Whether each table could take missing(table) more pages, all at once.
  template <class Missing>
  [[nodiscard]] bool can_take(Missing missing) const {
    if (layout_.pools_pages()) return missing(0) + missing(1) <= pages_[0].available();
    for (size_t table = 0; table < tables(); ++table) {
      if (missing(table) > pages_[table].available()) return false;
    }
    return true;
  }
  // Whether a sequence could read its prompt from `prefix` on, and leave `spare_pages` for each table of the
  // first pool.
  [[nodiscard]] bool has_room(const CachedPrefix& prefix, Reach reach, int64_t spare_pages = 0) const;
  void forget_prefixes();

 private:
  StateLayout layout_;
  PrefixIndex prefixes_;  // of the first table's published pages
  std::vector<BlockPool> pages_;
  BlockPool slots_;
};

}  // namespace nybble
