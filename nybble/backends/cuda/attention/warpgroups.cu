// Prefill attention on Hopper's wgmma. Three warpgroups share each round of pages, or two for wide heads, and
// one more does all the loading. They never meet at a barrier, so one's softmax runs beside the others'
// products.
#include "nybble/backends/cuda/attention/warpgroup_products.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"

namespace nybble::cuda {
namespace {

constexpr int kLoaderWarps = 4;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Three warpgroups with heads of 128 need 160 each.
template <int kHead>
constexpr int kLoaderRegisters = kHead == 128 ? 32 : 56;

// Keys and values change hands separately, which gives each more time to arrive.
struct Handover {
  ptx::Barrier filled;
  ptx::Barrier emptied;
};

// It follows any queries in shared memory.
template <int kHead>
struct Ring {
  using Products = WarpgroupProducts<kHead>;
  using StoredPage = QuantizedPage<kHead, Products::kRoundPages>;
  static constexpr unsigned kStages = warpgroup_stages(kHead);
  static constexpr int kStoredStages = warpgroup_stored_stages(kHead);
  static_assert(Products::kRoundPages == kLoaderWarps);

  std::byte rounds[kStages][Products::Page::kRoundBytes];
  Handover keys[kStages];
  Handover values[kStages];

  // A quantised page as it arrives.
  __device__ std::byte* stored(unsigned round, int warp) {
    return reinterpret_cast<std::byte*>(this + 1) +
           (round % kStoredStages * kLoaderWarps + warp) * StoredPage::kStride;
  }

  // The parity of a round's use of its stage.
  __device__ static int lap_of(int round) { return round / kStages % 2; }
};

struct Rounds {
  int first_key;
  int count;

  __device__ explicit Rounds(KeyRange keys)
      : first_key(keys.first / kPageTokens * kPageTokens), count(ceil_div(keys.end - first_key, kKeys)) {}

  static constexpr int kKeys = kLoaderWarps * kPageTokens;
};

// Each warp loads one page of each round.
template <int kHead>
__device__ void load_rounds(const AttentionParameters& parameters, DealtPages& pages, int kv_head,
                            KeyRange keys, Ring<kHead>& ring) {
  using Page = typename WarpgroupProducts<kHead>::Page;
  const int warp = warp_index() % kLoaderWarps;
  for (int round = 0; round < Rounds(keys).count; ++round) {
    const int stage = round % ring.kStages;
    const HeadPage source = parameters.head_page(pages.look_up(round), kv_head);
    const KeyRange slots = keys.slots_of(pages.page(round));
    std::byte* target = ring.rounds[stage] + warp * Page::kStride;
    ring.keys[stage].emptied.wait(ring.lap_of(round) ^ 1);
    Page::template copy<true, false>(target, source, parameters.layout, slots);
    ring.keys[stage].filled.arrive_after_copies();
    ring.values[stage].emptied.wait(ring.lap_of(round) ^ 1);
    Page::template copy<false, true>(target, source, parameters.layout, slots);
    ring.values[stage].filled.arrive_after_copies();
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// The same from a quantised cache.
template <int kHead>
__device__ void expand_rounds(const AttentionParameters& parameters, DealtPages& pages, int kv_head,
                              KeyRange keys, Ring<kHead>& ring) {
  using Products = WarpgroupProducts<kHead>;
  using StoredPage = typename Ring<kHead>::StoredPage;
  constexpr bool kIsCramped = kLoaderRegisters<kHead> == 32;
  constexpr int kAhead = Ring<kHead>::kStoredStages - 1;
  const int warp = warp_index() % kLoaderWarps;
  const int rounds = Rounds(keys).count;
  for (int round = -kAhead; round < rounds; ++round) {
    if (const int copied = round + kAhead; copied < rounds) {
      StoredPage::template copy<kIsCramped ? 1 : 4>(ring.stored(copied, warp),
                                                    parameters.head_page(pages.look_up(copied), kv_head),
                                                    parameters.layout, keys.slots_of(pages.page(copied)));
    }
    ptx::commit_copies();
    if (round < 0) continue;
    const int stage = round % ring.kStages;
    ptx::wait_for_copies<kAhead>();
    ring.values[stage].emptied.wait(ring.lap_of(round) ^ 1);  // which the keys were before
    __syncwarp();
    StoredPage::template expand<kIsCramped ? 2 : 4>(ring.stored(round, warp),
                                                    ring.rounds[stage] + warp * Products::Page::kStride,
                                                    parameters.layout, keys.slots_of(pages.page(round)));
    ptx::fence_async_proxy();
    ring.keys[stage].filled.arrive();
    ring.values[stage].filled.arrive();
    __syncwarp();  // the stored page is free
  }
}

template <int kHead>
__device__ void attend_to_rounds(const AttentionParameters& parameters, const LaneRows& lane, Rounds rounds,
                                 Ring<kHead>& ring) {
  using Products = WarpgroupProducts<kHead>;
  PrefillSoftmax<Products> softmax(lane.queries, parameters);
  if constexpr (is_wide(kHead)) {  // whose queries are in shared memory
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
    ptx::sync_warpgroup();
  }
  for (int round = 0; round < rounds.count; ++round) {
    const int stage = round % ring.kStages;
    ring.keys[stage].filled.wait(ring.lap_of(round));
    softmax.attend(ring.rounds[stage], rounds.first_key + round * Rounds::kKeys, lane.visible, [&] {
      ring.keys[stage].emptied.arrive_if(lane_index() == 0);
      ring.values[stage].filled.wait(ring.lap_of(round));
    });
    ring.values[stage].emptied.arrive_if(lane_index() == 0);
  }
  store_rows(parameters, lane, softmax);
}

#endif

template <int kHead, bool kQuantized>
__global__ void __launch_bounds__((WarpgroupProducts<kHead>::kWarps + kLoaderWarps) * 32, 1)
    warpgroup_attention_kernel(const __grid_constant__ AttentionParameters parameters, const int end_tile) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Products = WarpgroupProducts<kHead>;
  static_assert(Products::Queries::kSharedBytes + sizeof(Ring<kHead>) ==
                warpgroup_shared_bytes(kHead, false));
  auto& ring = *reinterpret_cast<Ring<kHead>*>(dynamic_shared_memory() + Products::Queries::kSharedBytes);
  const int kv_heads = parameters.op.heads.kv_heads;
  const int kv_head = blockIdx.x % kv_heads;

  ptx::let_next_kernel_start();
  if (threadIdx.x < 2 * ring.kStages) {
    Handover& handover = (threadIdx.x < ring.kStages ? ring.keys : ring.values)[threadIdx.x % ring.kStages];
    handover.filled.initialize(kLoaderWarps * 32);
    handover.emptied.initialize(Products::kWarps);
  }
  __syncthreads();
  // Later rows see more keys, so they start first.
  const Tile tile = find_tile<Products::kRows>(parameters, end_tile - 1 - blockIdx.x / kv_heads);
  ptx::wait_for_previous_kernel();
  if (tile.first_row >= tile.rows) return;
  const int first_position = parameters.arguments.batch.positions[tile.run_start];
  const KeyRange keys = keys_of<Products::kRows>(parameters, tile, first_position);
  if (warp_index() < Products::kWarps) {
    ptx::grow_registers<is_wide(kHead) ? 224 : (512 - kLoaderRegisters<kHead>) / 3>();
    attend_to_rounds(parameters, find_rows(parameters, tile, first_position, kv_head), Rounds(keys), ring);
  } else {
    ptx::shrink_registers<kLoaderRegisters<kHead>>();
    DealtPages pages = pages_to_load<Products>(parameters, tile, keys);
    (kQuantized ? expand_rounds<kHead> : load_rounds<kHead>)(parameters, pages, kv_head, keys, ring);
  }
#endif
}

}  // namespace

void launch_warpgroup_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                                const LaunchContext& context) {
  with_padded_head(op, [&]<class Head>(Head) {
    constexpr int kHead = Head::value;
    using Products = WarpgroupProducts<kHead>;
    const bool quantized = is_quantized(op.kv_format);
    launch_tiles<Products::kRows>(
        quantized ? warpgroup_attention_kernel<kHead, true> : warpgroup_attention_kernel<kHead, false>, op,
        arguments, context, Products::kWarps + kLoaderWarps, {1, warpgroup_shared_bytes(kHead, quantized)});
  });
}

}  // namespace nybble::cuda
