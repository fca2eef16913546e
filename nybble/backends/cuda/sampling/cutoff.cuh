// Finds where top-k and top-p cut a row, by radix selection instead of a sort. One block does the work.
//
// A token's depth is how far its logit lies below the largest, over the temperature, in fixed point. Depths
// spread evenly over a histogram's bins, as a float's bits would not, and masses are integers, so the order
// of the atomic additions does not matter.
//
// A selection makes up to three passes, and one block is slow to read a whole row. So a pass skips the chunks
// whose largest logit is already cut off, and top-k is first applied to those largest logits.
#pragma once

#include <cfloat>
#include <cub/block/block_scan.cuh>

#include "nybble/backends/cuda/sampling/row.cuh"

namespace nybble::cuda {

constexpr int kCutoffThreads = 1024;

class RowDepths {
 public:
  // Deeper tokens are less than 2^-32 as likely as the best one, and SamplingRow::noise cannot lift them.
  static constexpr uint32_t kDeepest = 22U << 27;

  // summaries: [chunks] of this row.
  __device__ RowDepths(const LogitRow& row, const ChunkSummary* summaries, int chunks, float largest,
                       float temperature)
      : row_(row),
        summaries_(summaries),
        chunks_(chunks),
        largest_(largest),
        steps_per_logit_(fminf(0x1p27F / temperature, FLT_MAX)) {}

  // Calls visit(token, logit, depth) for each token no deeper than `cutoff`, spread over the block.
  template <class Visit>
  __device__ void for_each_token(uint32_t cutoff, Visit visit) const {
    constexpr int kWarps = kCutoffThreads / 32;
    // Likely tokens often have neighbouring ids, so neighbouring chunks go to different warps.
    for (int first = warp_index(); first < chunks_; first += kCutoffThreads) {
      const int own = first + lane_index() * kWarps;
      uint32_t lanes = __ballot_sync(kAllLanes, own < chunks_ && depth_of_chunk(own) <= cutoff);
      for (; lanes != 0; lanes &= lanes - 1) {
        row_.for_chunk(first + (__ffs(lanes) - 1) * kWarps, [&](int token, float logit) {
          const uint32_t depth = depth_of(logit);
          if (depth <= cutoff) visit(token, logit, depth);
        });
      }
    }
  }

  // Calls visit(depth) for the best token of each chunk, if it is no deeper than `cutoff`.
  template <class Visit>
  __device__ void for_each_chunk(uint32_t cutoff, Visit visit) const {
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += kCutoffThreads) {
      const uint32_t depth = depth_of_chunk(chunk);
      if (depth <= cutoff) visit(depth);
    }
  }

  __device__ static unsigned long long mass(uint32_t depth) {
    return __float2ull_ru(0x1p32F * __expf(static_cast<float>(depth) * -0x1p-27F));
  }

 private:
  __device__ uint32_t depth_of(float logit) const {
    return __float2uint_ru((largest_ - logit) * steps_per_logit_);  // saturates
  }
  __device__ uint32_t depth_of_chunk(int chunk) const {
    return depth_of(from_ordered_key(summaries_[chunk].largest));
  }

  LogitRow row_;
  const ChunkSummary* summaries_;
  int chunks_;
  float largest_;
  float steps_per_logit_;
};

// In shared memory.
struct DepthHistogram {
  using Weight = unsigned long long;
  using Scan = cub::BlockScan<Weight, kCutoffThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static constexpr int kDigitBits = 11;

  Scan::TempStorage scan_storage;
  Weight bins[1 << kDigitBits];
  Weight remaining;  // of the target, within the chosen bin
  uint32_t found;    // the shallowest depth of the chosen bin
  bool takes_bin;    // whether the target takes all of it

  // A depth that keeps the fewest items which weigh target_of(total weight). That must be 1 or more.
  // Only those no deeper than `cutoff` count, and if they weigh less, the result is `cutoff`.
  // for_items(cutoff, add) calls add(depth, weight) for each of them, spread over the block.
  template <class ForItems, class TargetOf>
  __device__ uint32_t find_cutoff(uint32_t cutoff, ForItems for_items, TargetOf target_of) {
    constexpr int kBinsPerThread = (1 << kDigitBits) / kCutoffThreads;
    uint32_t floor = 0;
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      for (int bin = 0; bin < kBinsPerThread; ++bin) bins[threadIdx.x * kBinsPerThread + bin] = 0;
      __syncthreads();
      for_items(cutoff, [&](uint32_t depth, Weight weight) {
        if (depth >= floor) atomicAdd(&bins[(depth - floor) >> shift], weight);
      });
      const Weight carried = shift == 2 * kDigitBits ? 0 : remaining;
      __syncthreads();

      Weight own[kBinsPerThread];
      Weight before[kBinsPerThread];
      Weight total = 0;
      for (int bin = 0; bin < kBinsPerThread; ++bin) own[bin] = bins[threadIdx.x * kBinsPerThread + bin];
      Scan(scan_storage).ExclusiveSum(own, before, total);
      const Weight target = shift == 2 * kDigitBits ? target_of(total) : carried;
      if (target > total) break;
      for (int bin = 0; bin < kBinsPerThread; ++bin) {
        if (before[bin] < target && target <= before[bin] + own[bin]) {
          found = floor + ((threadIdx.x * kBinsPerThread + bin) << shift);
          remaining = target - before[bin];
          takes_bin = target == before[bin] + own[bin];
        }
      }
      __syncthreads();
      floor = found;
      cutoff = min(cutoff, floor + ((1U << shift) - 1));
      if (takes_bin) break;
    }
    return cutoff;
  }
};

// The depth down to which min-p, top-k and then top-p keep tokens.
__device__ inline uint32_t filter_cutoff(const RowDepths& depths, const SamplingRow& settings) {
  using Weight = DepthHistogram::Weight;
  __shared__ DepthHistogram histogram;
  uint32_t cutoff = RowDepths::kDeepest;
  if (settings.min_p > 0) cutoff = min(cutoff, __float2uint_ru(-0x1p27F * logf(settings.min_p)));
  if (settings.top_k > 0) {
    const auto top_k = [&](Weight) { return static_cast<Weight>(settings.top_k); };
    const auto chunk_counts = [&](uint32_t deepest, auto add) {
      depths.for_each_chunk(deepest, [&](uint32_t depth) { add(depth, 1); });
    };
    const auto token_counts = [&](uint32_t deepest, auto add) {
      depths.for_each_token(deepest, [&](int, float, uint32_t depth) { add(depth, 1); });
    };
    // The best tokens of k chunks are k tokens, so the k-th best of all lies no deeper.
    cutoff = histogram.find_cutoff(cutoff, chunk_counts, top_k);
    cutoff = histogram.find_cutoff(cutoff, token_counts, top_k);
  }
  if (settings.top_p < 1) {
    const auto token_masses = [&](uint32_t deepest, auto add) {
      depths.for_each_token(deepest, [&](int, float, uint32_t depth) { add(depth, RowDepths::mass(depth)); });
    };
    cutoff = histogram.find_cutoff(cutoff, token_masses, [&](Weight total) {
      return max(Weight{1}, __double2ull_ru(static_cast<double>(total) * settings.top_p));
    });
  }
  return cutoff;
}

}  // namespace nybble::cuda
