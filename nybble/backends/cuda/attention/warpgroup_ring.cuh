// The ring in shared memory through which pages reach Hopper's warpgroups, and the warpgroup that fills it.
// Only code built for sm_90a may use these.
#pragma once

#include "nybble/backends/cuda/attention/warpgroup_products.cuh"
#include "nybble/backends/cuda/attention/warpgroup_tasks.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"

namespace nybble::cuda {

constexpr int kLoaderWarps = 4;

// Three warpgroups with heads of 128 need 160 each.
template <int kHead>
constexpr int kLoaderRegisters = kHead == 128 ? 32 : 56;

// Keys and values change hands separately, which gives each more time to arrive.
struct Handover {
  ptx::Barrier filled;
  ptx::Barrier emptied;
};

// It follows the queries in shared memory. Its rounds are counted across all of a block's tasks.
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
  Task tasks[kMostBlockTasks];

  // A quantised page as it arrives.
  __device__ std::byte* stored(unsigned round, int warp) {
    return reinterpret_cast<std::byte*>(this + 1) +
           (round % kStoredStages * kLoaderWarps + warp) * StoredPage::kStride;
  }

  __device__ ptx::SharedAddress keys_of(int round) const {
    return ptx::shared_address(rounds[round % kStages]);
  }
  __device__ ptx::SharedAddress values_of(int round) const {
    return keys_of(round) + Products::Page::kValuesOffset;
  }

  // Each warp that multiplies calls all four for every round.
  __device__ void await_keys(int round) { keys[round % kStages].filled.wait(lap_of(round)); }
  __device__ void await_values(int round) { values[round % kStages].filled.wait(lap_of(round)); }
  __device__ void release_keys(int round) { keys[round % kStages].emptied.arrive_if(lane_index() == 0); }
  __device__ void release_values(int round) { values[round % kStages].emptied.arrive_if(lane_index() == 0); }

  // The parity of a round's use of its stage.
  __device__ static int lap_of(int round) { return round / kStages % 2; }
};

template <int kHead>
__device__ DealtPages pages_of(const AttentionParameters& parameters, const Task& task) {
  return pages_to_load<WarpgroupProducts<kHead>>(parameters, task.tile, task.keys, blockIdx.y, task.splits);
}

// Each warp loads one page of each round. `passed` rounds have gone through the ring before these.
template <int kHead>
__device__ void load_rounds(const AttentionParameters& parameters, const Task& task, int passed,
                            Ring<kHead>& ring) {
  using Page = typename WarpgroupProducts<kHead>::Page;
  const int warp = warp_index() % kLoaderWarps;
  DealtPages pages = pages_of<kHead>(parameters, task);
  for (int round = 0; round < task.rounds; ++round) {
    const int stage = (passed + round) % ring.kStages;
    const int last_lap = ring.lap_of(passed + round) ^ 1;
    const HeadPage source = parameters.head_page(pages.look_up(round), task.kv_head);
    const KeyRange slots = task.keys.slots_of(pages.page(round));
    std::byte* target = ring.rounds[stage] + warp * Page::kStride;
    ring.keys[stage].emptied.wait(last_lap);
    Page::template copy<true, false>(target, source, parameters.layout, slots);
    ring.keys[stage].filled.arrive_after_copies();
    ring.values[stage].emptied.wait(last_lap);
    Page::template copy<false, true>(target, source, parameters.layout, slots);
    ring.values[stage].filled.arrive_after_copies();
  }
}

// The same from a quantised cache.
template <int kHead>
__device__ void expand_rounds(const AttentionParameters& parameters, const Task& task, int passed,
                              Ring<kHead>& ring) {
  using Products = WarpgroupProducts<kHead>;
  using StoredPage = typename Ring<kHead>::StoredPage;
  constexpr bool kIsCramped = kLoaderRegisters<kHead> == 32;
  constexpr int kAhead = Ring<kHead>::kStoredStages - 1;
  const int warp = warp_index() % kLoaderWarps;
  DealtPages pages = pages_of<kHead>(parameters, task);
  for (int round = -kAhead; round < task.rounds; ++round) {
    if (const int copied = round + kAhead; copied < task.rounds) {
      StoredPage::template copy<kIsCramped ? 1 : 4>(
          ring.stored(copied, warp), parameters.head_page(pages.look_up(copied), task.kv_head),
          parameters.layout, task.keys.slots_of(pages.page(copied)));
    }
    ptx::commit_copies();
    if (round < 0) continue;
    const int stage = (passed + round) % ring.kStages;
    ptx::wait_for_copies<kAhead>();
    ring.values[stage].emptied.wait(ring.lap_of(passed + round) ^ 1);  // which the keys were before
    __syncwarp();
    StoredPage::template expand<kIsCramped ? 2 : 4>(ring.stored(round, warp),
                                                    ring.rounds[stage] + warp * Products::Page::kStride,
                                                    parameters.layout, task.keys.slots_of(pages.page(round)));
    ptx::fence_async_proxy();
    ring.keys[stage].filled.arrive();
    ring.values[stage].filled.arrive();
    __syncwarp();  // the stored page is free
  }
}

template <int kHead, bool kQuantized>
__device__ void load_tasks(const AttentionParameters& parameters, int turns, Ring<kHead>& ring) {
  for (int turn = 0, passed = 0; turn < turns; passed += ring.tasks[turn++].rounds) {
    if (ring.tasks[turn].rounds == 0) continue;
    (kQuantized ? expand_rounds<kHead> : load_rounds<kHead>)(parameters, ring.tasks[turn], passed, ring);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace nybble::cuda
