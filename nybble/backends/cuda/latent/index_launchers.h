// The kernels that fill DeepSeek-V4's cache, and choose among its entries. Plain C++, shared by planner and
// launchers.
#pragma once

#include "nybble/ops/latent.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

constexpr int kStoredDimension = 512;
constexpr int kStoredRotated = 64;
constexpr int kIndexDimension = 128;
constexpr int kIndexHeadsAtOnce = 16;
constexpr int kMostIndexHeads = 64;
constexpr int kGreatestTopK = 1024;

constexpr int kSelectThreads = 256;
constexpr int kHeldEntries = 13 * kSelectThreads;  // by a block: its best so far, and their next rivals
constexpr int kSelectSharedBytes = 48 * 1024;      // two blocks fit on any multiprocessor from Ampere on
constexpr int kTileEntries = 32;                   // that a warp scores at once

struct alignas(8) RankedEntry {
  uint32_t key;  // its score's ordered_key()
  int32_t entry;
};

// How blocks share the entries of some tokens. Each "split" scores a span of them, and hands on its top_k as
// candidates. Each "part" of a second launch keeps the top_k of a span of candidates, and the last to finish
// merges those. The launches depend on no position: a token takes as many splits and parts as it needs.
struct EntryShares {
  static constexpr int kLeastSpan = 4 * kTileEntries;  // a tile for each of a multiprocessor's tensor cores
  static constexpr int kBlocksEach = 8;                // multiprocessor, in a launch that is split
  static constexpr int kMostParts = 16;

  int top_k;
  int splits;
  // Those that run at once. A split repeats the work on the queries, so the others take only long contexts.
  int resident_splits;
  int parts;

  EntryShares(const SelectEntriesOp& op, int64_t tokens, int processors)
      : top_k(op.top_k),
        splits(static_cast<int>(
            std::max<int64_t>(std::min<int64_t>({kBlocksEach * processors / tokens, processors,
                                                 ceil_div(op.max_context / kIndexedRatio, kLeastSpan)}),
                              1))),
        resident_splits(static_cast<int>(std::clamp<int64_t>(2 * processors / tokens, 1, splits))),
        parts(std::min(ceil_div(splits * top_k, kHeldEntries), kMostParts)) {}

  // The entries in each split of a token that sees `visible`.
  [[nodiscard]] NYBBLE_HOST_DEVICE int span(int visible) const {
    const int resident = std::clamp(ceil_div(visible, resident_splits), +kLeastSpan, +kHeldEntries);
    return round_up(std::max(ceil_div(visible, splits), resident), kTileEntries);
  }
  // Of a token: its splits', and then its parts'.
  [[nodiscard]] NYBBLE_HOST_DEVICE int candidates() const { return (splits + parts) * top_k; }

  // A counter for each token, and then their candidates. No number of tokens or context takes more than this.
  static int64_t counters_bytes(int processors) {
    return round_up(int64_t{4} * kBlocksEach * processors, 256);
  }
  static int64_t workspace_bytes(const SelectEntriesOp& op, int64_t tokens, int processors) {
    const int64_t blocks = std::min<int64_t>(tokens, kBlocksEach) * processors;
    return counters_bytes(processors) + 2 * blocks * op.top_k * int64_t{sizeof(RankedEntry)};
  }
};

void launch_latent_store(const LatentStoreOp& op, const LatentStoreOp::Arguments& arguments,
                         const LaunchContext& context);
void launch_select_entries_warpgroups(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                                      const LaunchContext& context);
void launch_select_entries_warps(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                                 const LaunchContext& context);

}  // namespace nybble::cuda
