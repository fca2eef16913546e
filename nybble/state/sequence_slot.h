#pragma once

#include <span>
#include <vector>

#include "nybble/state/state_pools.h"

namespace nybble {

// A snapshot inside a run.
struct SlotCut {
  int64_t position = 0;  // the tokens before it
  int32_t slot = kNoBlock;
};

// What one run does with slots. It reads the state from `source` and leaves it in each of `cuts` in turn, and
// at last in `slot`. So nothing is ever copied: a snapshot is a slot that its sequence has moved on from.
struct SlotUse {
  int32_t slot = kNoBlock;
  int32_t source = kNoBlock;  // which stands for zeros; most often the same as `slot`
  // A run with a draft leaves the state as it was, and saves its inputs. The next first applies this many.
  int32_t replayed_tokens = 0;
  std::span<const SlotCut> cuts = {};  // ascending. A short run has none
};

// A running sequence's slot, and the snapshots that it leaves in the prefix cache. `prefixes` are always the
// sequence's, up to the end of each page that it has published.
class SequenceSlot {
 public:
  // It starts from the snapshot at the end of `prefixes`. `pools` must have room for it, and outlive it.
  SequenceSlot(StatePools& pools, std::span<const PrefixId> prefixes);
  SequenceSlot(const SequenceSlot&) = delete;
  SequenceSlot& operator=(const SequenceSlot&) = delete;
  ~SequenceSlot();

  // Another request is likely to start with the first `tokens`. Until this is called, it leaves no snapshots.
  void expect_resumption(int64_t tokens);
  // Whether a snapshot after `tokens` would save a later request enough, given where this one started.
  [[nodiscard]] bool is_worth_a_snapshot(int64_t tokens) const;
  // The longest draft after the token at `position`. One that spanned a snapshot's place would lose it.
  [[nodiscard]] int64_t longest_draft(int64_t position) const;

  // Call it for each run in turn, and then finish_run() once the step has been launched.
  SlotUse begin_run(int64_t first, int64_t end, bool has_draft, std::span<const PrefixId> prefixes,
                    int64_t most_cuts);
  void finish_run(std::span<const PrefixId> prefixes);
  // Call it when `prefixes` have grown, since a snapshot may be waiting for its own.
  void publish(std::span<const PrefixId> prefixes);

 private:
  struct Snapshot {
    int64_t page;
    int32_t slot;
  };

  [[nodiscard]] bool is_expected(int64_t page) const;
  // The page boundary from which a snapshot is wanted even if nobody is expected there.
  [[nodiscard]] int64_t due_page() const;
  // Leaves the slot behind as the snapshot after `page` pages, unless there is one or no slot is free.
  bool move_on(int64_t page, std::span<const PrefixId> prefixes);

  BlockPool* slots_;
  int64_t page_tokens_;
  int32_t slot_ = kNoBlock;
  int32_t source_ = kNoBlock;
  int64_t position_;                 // the tokens that the state has taken in
  std::vector<int64_t> expected_;    // in pages
  int64_t last_page_;                // where it last had a snapshot, or did without
  PrefixId passing_ = kEmptyPrefix;  // its latest snapshot where nobody is expected
  std::vector<Snapshot> left_;       // by the run that has begun
  // Left by earlier runs. With a lookahead, a prefix has no id until the token after it has been seen.
  std::vector<Snapshot> unpublished_;
  std::vector<SlotCut> cuts_;
};

}  // namespace nybble
