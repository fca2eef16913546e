// What a model's layers keep between steps, and how much memory that takes.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "nybble/ops/paged_kv.h"

namespace nybble {

// A row for each `ratio` tokens, in pages. Keys are one such declaration, and values another.
struct Rows {
  int64_t row_bytes = 0;
  int64_t ratio = 1;                  // a power of two
  int64_t window = 0;                 // the tokens whose rows a token reads, itself included; 0 for all
  int64_t page_tokens = kPageTokens;  // a power of two, and no less than `ratio`; with a window, kPageTokens
  int64_t most_read = 0;  // rows that one token reads, on average, if it passes over others that it sees
};

// One block for each sequence, which every token rewrites. It starts as zeros.
struct Slot {
  int64_t bytes = 0;

  [[nodiscard]] int64_t padded_bytes() const { return round_up(bytes, 256); }
};

using StateKind = std::variant<Rows, Slot>;

// Besides a pool's slots: one that stays zeros, and one that padding writes to.
constexpr int64_t kUnpooledSlots = 2;

// How many blocks each pool has.
struct StateCapacity {
  std::vector<int64_t> pages = {};  // for each table
  int64_t slots = 0;                // for running sequences and snapshots
};

// What the pools that do not grow with the context are sized for.
struct StateLoad {
  int64_t sequences = 0;        // that run at once
  int64_t step_tokens = 0;      // the most in one step
  int64_t cached_prefixes = 0;  // that should stay ready to resume from
};

// All rows with one window share a page table, so a page's number means the same page in each of them.
// Likewise all slots share their numbers.
class StateLayout {
 public:
  struct Table {
    int64_t window = 0;
    int64_t page_bytes = 0;
  };

  // With a `lookahead` of 1, some rows also depend on the token after their own, as a drafter's do.
  explicit StateLayout(std::span<const StateKind> kinds = {}, int64_t lookahead = 0);

  // Prefixes are cached at multiples of the first table's, which is the most that any rows ask for. Windows
  // keep short pages, since a row in one can be a hundred times the size.
  [[nodiscard]] int64_t page_tokens(size_t table = 0) const {
    return table == 0 ? page_tokens_ : kPageTokens;
  }
  // A cached page is named by its tokens and this many more.
  [[nodiscard]] int64_t lookahead() const { return lookahead_; }
  [[nodiscard]] bool is_compressed() const { return page_tokens_ > kPageTokens; }
  // Whether there is no slot, and one window, each of whose rows can lie in the memory of a row without one.
  // A page then serves either table, so memory goes to long contexts or to many windows as the load asks.
  [[nodiscard]] bool pools_pages() const { return pools_pages_; }
  // The first has no window. It names the prefixes in the cache, so it exists even if no rows use it.
  [[nodiscard]] const std::vector<Table>& tables() const { return tables_; }
  [[nodiscard]] int64_t slot_bytes() const { return slot_bytes_; }

  [[nodiscard]] size_t table_of(const Rows& rows) const;
  [[nodiscard]] int64_t page_bytes(const Rows& rows) const {
    return page_tokens(table_of(rows)) / rows.ratio * rows.row_bytes;
  }
  [[nodiscard]] int64_t pages_for(int64_t tokens, size_t table = 0) const {
    return ceil_div(tokens, page_tokens(table));
  }
  // The first page of a table that is read by the tokens in its page of `position`, or by any later one.
  [[nodiscard]] int64_t first_page_read(size_t table, int64_t position) const;
  // The most that a sequence holds of a table with a window, as it decodes or reads a chunk of its prompt.
  [[nodiscard]] int64_t window_pages(const Table& table, int64_t chunk_tokens = 0) const {
    return ceil_div(table.window - 1, kPageTokens) + 1 + ceil_div(chunk_tokens, kPageTokens);
  }

  // What each further token of a long context takes.
  [[nodiscard]] int64_t bytes_per_token() const { return tables_.front().page_bytes / page_tokens_; }
  // What a sequence with a long context takes besides.
  [[nodiscard]] int64_t bytes_per_sequence() const;
  // What the last of `context` tokens reads of the rows; and of its slot, which it also writes.
  [[nodiscard]] int64_t row_bytes_read(int64_t context) const;
  [[nodiscard]] int64_t slot_bytes_moved() const { return 2 * slot_bytes_; }

  // With `pages` in the first table. A window gets at least what `load` needs, but never more tokens than the
  // first.
  [[nodiscard]] StateCapacity capacity(int64_t pages, const StateLoad& load) const;
  // The same, but a window that can take the first table's pages gets only what one sequence needs.
  [[nodiscard]] StateCapacity least_capacity(int64_t pages, const StateLoad& load) const;
  [[nodiscard]] int64_t bytes(const StateCapacity& capacity) const;

 private:
  [[nodiscard]] bool can_pool_pages() const;
  [[nodiscard]] int64_t memory_of_page(size_t table) const {
    return tables_[pools_pages_ ? 0 : table].page_bytes;
  }

  int64_t lookahead_;
  bool pools_pages_ = false;
  int64_t page_tokens_ = kPageTokens;
  std::vector<Table> tables_ = {Table{}};
  std::vector<Rows> rows_;
  int64_t slot_bytes_ = 0;
};

}  // namespace nybble
