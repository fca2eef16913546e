#pragma once

#include <optional>

#include "nybble/state/sequence_slot.h"

namespace nybble {

// A page for each of its table's page_tokens() positions. Those behind a window are kNoBlock.
using PageTable = std::vector<int32_t>;

// Where later requests are likely to part from a sequence, in tokens.
struct Resumptions {
  int64_t shared = 0;         // with earlier requests, as far as the cache shows
  int64_t first_message = 0;  // the end of a system prompt, or 0
  int64_t settled = 0;        // of the prompt, even by a turn that drops the reasoning of earlier ones
  int64_t repeated = 0;       // of the prompt, by a chat's next turn
  int64_t prompt = 0;
};

// The blocks that a running sequence holds. They may go back while a step that uses them is open, because
// whoever gets them next runs after it.
class SequenceState {
 public:
  // `pools` must have room for it, and outlive it.
  SequenceState(StatePools& pools, CachedPrefix prefix, Reach reach);
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;
  ~SequenceState();

  [[nodiscard]] std::span<const PageTable> tables() const { return tables_; }

  [[nodiscard]] int64_t missing_pages(size_t table, Reach reach) const;
  void grow(Reach reach);
  [[nodiscard]] bool can_grow(Reach reach) const;
  // Rolls back. What was written past `length` in the last page is written again before any run reads it.
  void shorten(int64_t length);
  // Frees the pages that have left their windows, given where the next run starts.
  void slide_to(int64_t position);

  // Offers the prefix cache each full page of the first `length` positions, which have been run or are about
  // to be, as far as `tokens` name them. Any run of the same step may then read it, so the caller must
  // leave out rows that would not be ready.
  void publish(std::span<const int32_t> tokens, int64_t length, std::string_view scope);
  // What those requests would need is kept longest.
  void expect_resumptions(const Resumptions& resumptions);

  // The longest draft that may follow the token at `position`, if there are pages for it.
  [[nodiscard]] int64_t longest_draft(int64_t position) const;
  // Call it for each run in turn, after publish(), and then finish_run() once the step has been launched.
  SlotUse begin_run(int64_t first, int64_t end, bool has_draft, int64_t most_cuts = 0);
  void finish_run();

 private:
  void give_back_pages(size_t table, int64_t kept);

  StatePools* pools_;
  const StateLayout* layout_;
  std::vector<PageTable> tables_;
  std::vector<int64_t> first_held_;   // of each table's pages
  std::vector<PrefixId> published_;   // up to the end of each page
  std::vector<int64_t> resumptions_;  // in pages
  std::optional<SequenceSlot> slot_;
};

}  // namespace nybble
