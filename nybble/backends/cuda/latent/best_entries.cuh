// An exact top-k of any number of entries, by one block. It holds the best so far in order of their indices,
// adds as many more as there is room for, and drops the worst by radix selection. Keeping the order breaks
// the ties.
#pragma once

#include "nybble/backends/cuda/latent/index_launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

__device__ inline int sum_of_earlier_lanes(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - value;
}

// It lives in shared memory. The whole block calls each method.
class BestEntries {
 public:
  static constexpr int kMostEach = kHeldEntries / kSelectThreads;

  // Leaves the best top_k of items [first, last) at the front, or all if there are fewer, and gives their
  // number. fill(item, count, slots) puts items from `item` on into `slots`. `count` is a multiple of the
  // block's threads, except at the end; it may be rounded up to one.
  template <class Fill>
  __device__ int find(int first, int last, int top_k, Fill fill) {
    int kept = 0;
    while (first < last) {
      const int count = min(last - first, (kHeldEntries - kept) / kSelectThreads * kSelectThreads);
      fill(first, count, held_ + kept);
      reinterpret_cast<uint4*>(bins_[threadIdx.x / (kBins / 4)])[threadIdx.x % (kBins / 4)] = {};
      __syncthreads();
      if (kept + count > top_k) drop_worst(kept + count, top_k);
      kept = min(kept + count, top_k);
      first += count;
    }
    return kept;
  }

  __device__ void write(int count, RankedEntry* target) const {
    for (int index = threadIdx.x; index < count; index += kSelectThreads) target[index] = held_[index];
  }

  __device__ void write(int count, int32_t* entries) const {
    for (int index = threadIdx.x; index < count; index += kSelectThreads) entries[index] = held_[index].entry;
  }

 private:
  static constexpr int kDigitBits = 8;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kDigits = 32 / kDigitBits;
  static constexpr int kWarps = kSelectThreads / 32;
  static_assert(kDigits * kBins == 4 * kSelectThreads && kMostEach % 4 == 1);

  struct Cut {
    uint32_t digit : kDigitBits;
    uint32_t takes_all : 1;  // of those with that digit
    uint32_t wanted : 23;    // of them
  };

  // Where the best `wanted` end. Every warp works it out for itself, which saves a barrier.
  __device__ static Cut find_cut(const uint32_t* bins, int wanted) {
    constexpr int kOwnBins = kBins / 32;
    struct alignas(16) Counts {
      int of[kOwnBins];
    };
    const int lowest = kBins - kOwnBins * (lane_index() + 1);
    const Counts counts = *reinterpret_cast<const Counts*>(bins + lowest);
    int total = 0;
#pragma unroll
    for (const int count : counts.of) total += count;
    wanted -= sum_of_earlier_lanes(total);
    const bool is_here = wanted > 0 && wanted <= total;
    int bin = kOwnBins - 1;
    int size = counts.of[kOwnBins - 1];
#pragma unroll
    for (int next = kOwnBins - 2; next >= 0; --next) {
      if (wanted <= size) continue;
      wanted -= size;
      bin = next;
      size = counts.of[next];
    }
    const Cut cut{static_cast<uint32_t>(lowest + bin), wanted == size, static_cast<uint32_t>(wanted)};
    return bit_cast<Cut>(integer_max(is_here ? bit_cast<uint32_t>(cut) : 0));
  }

  __device__ void drop_worst(int count, int top_k) {
    // A thread takes neighbours, and an odd number of them, so that lanes read different banks.
    const int each = round_up(ceil_div(count, kSelectThreads) - 1, 4) + 1;
    RankedEntry own[kMostEach] = {};
    const auto for_own = [&](auto visit) {
#pragma unroll
      for (int index = 0; index < kMostEach; ++index) {
        if (index % 4 == 1 && index >= each) break;
        visit(own[index], threadIdx.x * each + index);
      }
    };
    // Those past the end rank below all the rest.
    for_own([&](RankedEntry& item, int slot) {
      if (slot < count) item = held_[slot];
    });

    uint32_t prefix = 0;  // of the last key to be kept, down to `shift`
    int shift = 32;
    int wanted = top_k;  // of those with that prefix
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      shift -= kDigitBits;
      prefix <<= kDigitBits;
      for_own([&](const RankedEntry& item, int) {
        atomicAdd(&bins_[digit][min(item.key >> shift ^ prefix, kBins)], 1);
      });
      __syncthreads();
      const Cut cut = find_cut(bins_[digit], wanted);
      prefix |= cut.digit;
      wanted = cut.wanted;
      if (cut.takes_all) break;
    }

    // Two counts share one word: those above the prefix, and those level with it.
    constexpr int kLevel = 1 << 16;
    const auto weight = [&](const RankedEntry& item) {
      return item.key >> shift > prefix ? 1 : item.key >> shift == prefix ? kLevel : 0;
    };
    int total = 0;
    for_own([&](const RankedEntry& item, int) { total += weight(item); });
    int before = sum_of_earlier_lanes(total);
    if (lane_index() == 31) warp_totals_[threadIdx.x / 32] = before + total;
    __syncthreads();
    before += integer_sum(lane_index() < threadIdx.x / 32 ? warp_totals_[lane_index()] : 0);
    int level_left = wanted - before / kLevel;
    int target = before % kLevel + min(before / kLevel, wanted);
    for_own([&](const RankedEntry& item, int) {
      const bool is_level = item.key >> shift == prefix;
      if (item.key >> shift > prefix || (is_level && level_left > 0)) held_[target++] = item;
      level_left -= is_level;
    });
    __syncthreads();
  }

  RankedEntry held_[kHeldEntries];
  alignas(16) uint32_t bins_[kDigits][kBins + 4];  // keys of another prefix go past the end, to save a branch
  int warp_totals_[kWarps];
};

}  // namespace nybble::cuda
