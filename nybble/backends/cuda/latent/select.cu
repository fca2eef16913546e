// SelectEntriesOp, as EntryShares divides it. No score reaches main memory, unless it is among its split's
// best.
#include "nybble/backends/cuda/latent/best_entries.cuh"
#include "nybble/backends/cuda/latent/index_scores.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/architecture.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

static_assert(kTileEntries == kCompressedPageTokens / kIndexedRatio, "a tile of keys is a page");

// blockIdx.x counts a launch's tokens, and blockIdx.y their splits or parts.
struct Selection {
  EntryShares shares;
  int last_token;
  uint32_t* finished_parts;  // [tokens]
  RankedEntry* candidates;   // [tokens, shares.candidates()]

  // A prompt's last tokens have the most to do, so they start first.
  __device__ int token() const { return last_token - blockIdx.x; }
  __device__ RankedEntry* own_candidates() const { return candidates + blockIdx.x * shares.candidates(); }
};

// For a block with nothing to do. If all left at once, the next kernel might not wait for the previous one.
__device__ void leave() {
  if (blockIdx.x == 0 && blockIdx.y == 0) ptx::wait_for_previous_kernel();
}

// With two blocks on a multiprocessor, registers would spill on Turing, and for bf16 keys on Ampere.
template <class Scores>
__global__ void __launch_bounds__(kSelectThreads,
                                  kCompiledCapability < (Scores::Keys::kRounded ? 80 : 90) ? 1 : 2)
    score_entries(const __grid_constant__ SelectEntriesOp::Arguments arguments,
                  const __grid_constant__ Selection selection, int heads) {
  using Keys = typename Scores::Keys;
  constexpr int kWarps = kSelectThreads / 32;
  constexpr int kTurnsAhead = 2;  // that L2 is asked for keys
  __shared__ IndexQueries queries;
  __shared__ BestEntries best;
  static_assert(sizeof(queries) + sizeof(best) <= kSelectSharedBytes);

  ptx::let_next_kernel_start();
  const int top_k = selection.shares.top_k;
  const int token = selection.token();
  const int position = arguments.batch.positions[token];
  const int visible = (position + 1) / kIndexedRatio;
  const int span = selection.shares.span(visible);
  const int first = blockIdx.y * span;
  const int last = min(first + span, visible);
  if (visible <= top_k || first >= visible) return leave();

  const PagedRows& keys = arguments.cache.index_keys;
  const int32_t* page_table =
      keys.page_table + int64_t{arguments.batch.token_sequences[token]} * keys.page_table_stride;
  // Warps take tiles in turn. Lane i has the page of its warp's i-th from `entry` on.
  const auto pages_from = [&](int entry) {
    return page_table[min(entry + (lane_index() * kWarps + warp_index()) * kTileEntries, last - 1) /
                      kTileEntries];
  };
  int pages = pages_from(first);
  const auto keys_of = [&](int turn) {
    return keys.pages + int64_t{__shfl_sync(kAllLanes, pages, turn)} * Keys::kBytes;
  };
  for (int turn = 0; turn < kTurnsAhead; ++turn) ptx::prefetch_lines<false>(keys_of(turn), Keys::kBytes);
  queries.find_turns(arguments.frequencies, position);
  __syncthreads();
  ptx::wait_for_previous_kernel();

  queries.load<Keys::kRounded>(arguments.queries.row<Bf16>(token), arguments.head_weights.row<float>(token),
                               heads);
  Scores::publish_queries();
  __syncthreads();
  const int kept = best.find(first, last, top_k, [&](int entry, int count, RankedEntry* slots) {
    // Warps that must keep in step score the last page again, past the end.
    const int end = round_up(count, Scores::kWarpsInStep * kTileEntries);
    for (int turn = 0, slot = warp_index() * kTileEntries; slot < end; ++turn, slot += kSelectThreads) {
      const Keys tile(keys_of(turn));
      ptx::prefetch_lines<false>(keys_of(turn + kTurnsAhead), Keys::kBytes);
      const int own = slot + scored_key();
      slots[own] = {ordered_key(Scores::of(tile, queries, heads)), entry + own};
    }
    pages = pages_from(entry + count);
  });
  if (span >= visible) return best.write(top_k, arguments.chosen.row<int32_t>(token));
  best.write(kept, selection.own_candidates() + blockIdx.y * min(span, top_k));
  if (blockIdx.y == 0 && threadIdx.x == 0) selection.finished_parts[blockIdx.x] = 0;
}

__device__ void find_best(BestEntries& best, const RankedEntry* candidates, int first, int last, int top_k) {
  best.find(first, last, top_k, [&](int item, int count, RankedEntry* slots) {
    // From L2, since another block of this launch may have written them.
    const auto* source = reinterpret_cast<const uint2*>(candidates + item);
    uint2 loaded[BestEntries::kMostEach];
#pragma unroll
    for (int index = 0; index < BestEntries::kMostEach; ++index) {
      if (const int slot = index * kSelectThreads + threadIdx.x; slot < count)
        loaded[index] = __ldcg(source + slot);
    }
#pragma unroll
    for (int index = 0; index < BestEntries::kMostEach; ++index) {
      if (const int slot = index * kSelectThreads + threadIdx.x; slot < count)
        slots[slot] = bit_cast<RankedEntry>(loaded[index]);
    }
  });
}

__global__ void __launch_bounds__(kSelectThreads, 2)
    merge_candidates(const int32_t* positions, MatrixView chosen,
                     const __grid_constant__ Selection selection) {
  __shared__ BestEntries best;

  ptx::let_next_kernel_start();
  const EntryShares& shares = selection.shares;
  const int top_k = shares.top_k;
  const int visible = (positions[selection.token()] + 1) / kIndexedRatio;
  const int span = shares.span(visible);
  int count = visible / span * min(span, top_k) + min(visible % span, top_k);
  const int parts = min(ceil_div(count, kHeldEntries), shares.parts);
  if (visible <= top_k || span >= visible || blockIdx.y >= parts) return leave();
  RankedEntry* candidates = selection.own_candidates();
  ptx::wait_for_previous_kernel();

  if (parts > 1) {
    static_assert(kHeldEntries / 2 - EntryShares::kMostParts > kGreatestTopK, "every part has top_k to give");
    const int each = ceil_div(count, parts);
    const int first = blockIdx.y * each;
    find_best(best, candidates, first, min(first + each, count), top_k);
    candidates += shares.splits * top_k;
    count = parts * top_k;
    best.write(top_k, candidates + blockIdx.y * top_k);
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicAdd(selection.finished_parts + blockIdx.x, 1) == parts - 1;
      __threadfence();
    }
    if (__syncthreads_or(is_last) == 0) return;
  }
  find_best(best, candidates, 0, count, top_k);
  best.write(top_k, chosen.row<int32_t>(selection.token()));
}

template <class Scores>
void launch_with(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                 const LaunchContext& context) {
  const int processors = context.device->processors;
  const auto select_for = [&](int first, int tokens) {
    if (tokens == 0) return;
    const Selection selection{
        EntryShares(op, tokens, processors), first + tokens - 1,
        reinterpret_cast<uint32_t*>(context.workspace),
        reinterpret_cast<RankedEntry*>(context.workspace + EntryShares::counters_bytes(processors))};
    launch(score_entries<Scores>, {dim3(tokens, selection.shares.splits), kSelectThreads}, context, arguments,
           selection, op.heads);
    if (selection.shares.splits == 1) return;
    launch(merge_candidates, {dim3(tokens, selection.shares.parts), kSelectThreads}, context,
           arguments.batch.positions, arguments.chosen, selection);
  };
  // Beside a long prompt, a decoding token would get one block however long its own context.
  const auto tokens = static_cast<int>(arguments.tokens());
  const int short_tokens = std::min(arguments.batch.short_tokens, tokens);
  select_for(0, short_tokens);
  select_for(short_tokens, tokens - short_tokens);
}

}  // namespace

void launch_select_entries_warps(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                                 const LaunchContext& context) {
  if (is_quantized(op.shape.format)) return launch_with<WarpScores<Fp4Keys>>(op, arguments, context);
  launch_with<WarpScores<Bf16Keys>>(op, arguments, context);
}

void launch_select_entries_warpgroups(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                                      const LaunchContext& context) {
  launch_with<WarpgroupScores>(op, arguments, context);
}

}  // namespace nybble::cuda
