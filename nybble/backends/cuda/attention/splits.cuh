// When tokens are too few to fill the GPU, several blocks share a head's keys. Each leaves a partial result,
// and a second kernel merges those.
#pragma once

#include "nybble/backends/cuda/attention/parameters.cuh"

namespace nybble::cuda {

// Attention over some of a head's keys, before normalising.
struct alignas(8) Tally {
  float anchor;  // a score near the largest
  float sum;     // of 2^(score - anchor)
};

struct Splits {
  int count;
  int round_keys;            // that a block takes at a time
  bool by_run;               // a run's tokens share their blocks
  float* values = nullptr;   // [tokens, query_heads, count, dimension]
  Tally* tallies = nullptr;  // [tokens, query_heads, count]

  Splits(int splits, int round_pages, bool shared_by_run, const AttentionOp& op, int64_t tokens,
         const LaunchContext& context)
      : count(splits), round_keys(round_pages * kPageTokens), by_run(shared_by_run) {
    if (count == 1) return;
    values = reinterpret_cast<float*>(context.workspace);
    tallies = reinterpret_cast<Tally*>(values + tokens * count * op.heads.query_width());
  }

  __device__ int first_of(const AttentionParameters& parameters, int token, int head) const {
    return ((token - parameters.arguments.first_token()) * parameters.op.heads.query_heads + head) * count;
  }

  // Those that a run needs. A graph's grid is made for the longest context, and a shorter one has fewer
  // rounds.
  __device__ int busy(const AttentionOp& op, int first_position) const {
    return min(count, (first_position - op.first_visible_key(first_position)) / round_keys + 1);
  }

  __device__ int busy_for_token(const AttentionParameters& parameters, int token) const {
    const RaggedBatch& batch = parameters.arguments.batch;
    return busy(parameters.op,
                batch.positions[by_run ? batch.run_starts[batch.token_sequences[token]] : token]);
  }
};

// Four columns of one head, from the partial results of a block's warps.
template <int kWarps, class TallyOf, class ValuesOf>
__device__ float4 merge_warps(TallyOf tally_of, ValuesOf values_of, Tally& total) {
  total = {kNoScore, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total.anchor = fmaxf(total.anchor, tally_of(warp).anchor);
  float4 merged{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const float factor = fast_exp2(tally_of(warp).anchor - total.anchor);
    total.sum += factor * tally_of(warp).sum;
    add_scaled(merged, factor, values_of(warp));
  }
  return merged;
}

// The merges read only the busy splits. This one is for up to kFewSplits, and heads that are not wide.
void merge_few_splits(const AttentionParameters& parameters, const Splits& splits,
                      const LaunchContext& context);

// For up to kMostSplits.
void merge_many_splits(const AttentionParameters& parameters, const Splits& splits,
                       const LaunchContext& context);

// For many rows: those of prompts, or of tokens that have no more splits than it loads at once.
constexpr int kSplitsAtOnce = 8;
void merge_by_columns(const AttentionParameters& parameters, const Splits& splits,
                      const LaunchContext& context);

// Tiles on mma.sync, whose keys `splits` blocks share by run. Unless that is one, the caller must merge them.
void launch_split_tiles(const AttentionOp& op, const AttentionOp::Arguments& arguments, const Splits& splits,
                        const LaunchContext& context);

}  // namespace nybble::cuda
