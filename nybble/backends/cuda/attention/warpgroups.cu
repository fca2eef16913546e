// Prefill attention on Hopper's wgmma. Three warpgroups share each round of pages, or two for wide heads, and
// one more does all the loading. They never meet at a barrier, so one's softmax runs beside the others'
// products. A block takes several tiles in turn, and loads each while it works on the one before.
#include "nybble/backends/cuda/attention/prompt_shape.h"
#include "nybble/backends/cuda/attention/warpgroup_ring.cuh"

namespace nybble::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// An idle task has none, and a run's last tile may have none for the later warpgroups.
__device__ bool has_own_rows(const Task& task) {
  return task.tile.first_row + (warp_index() & ~3) * kPrefillRows < task.tile.rows;
}

__device__ LaneRows rows_of(const AttentionParameters& parameters, const Task& task) {
  return find_rows(parameters, task.tile, task.first_position, task.kv_head);
}

// A task's, as the ring counts them.
struct Rounds {
  int first;
  int end;
  int first_key;
  int key_step;
};

template <int kHead>
__device__ Rounds rounds_of(const Task& task, int passed) {
  constexpr int kRoundKeys = WarpgroupProducts<kHead>::kRoundPages * kPageTokens;
  return {passed, passed + task.rounds,
          task.keys.first / kPageTokens * kPageTokens + static_cast<int>(blockIdx.y) * kRoundKeys,
          task.splits * kRoundKeys};
}

// For a warp that has no rows.
template <int kHead>
__device__ void pass_rounds(Rounds rounds, Ring<kHead>& ring) {
  for (int round = rounds.first; round < rounds.end; ++round) {
    ring.await_keys(round);
    ring.release_keys(round);
    ring.await_values(round);
    ring.release_values(round);
  }
}

// For wide heads, whose ring is too short to have two rounds in use.
template <int kHead, class Softmax>
__device__ void attend_in_turn(Rounds rounds, const LaneRows& lane, Ring<kHead>& ring, Softmax& softmax) {
  for (int round = rounds.first, key = rounds.first_key; round < rounds.end;
       ++round, key += rounds.key_step) {
    ring.await_keys(round);
    softmax.attend(ring.rounds[round % ring.kStages], key, lane.visible, [&] {
      ring.release_keys(round);
      ring.await_values(round);
    });
    ring.release_values(round);
  }
}

// A round's softmax runs while the tensor cores add the values of the round before.
template <int kHead, class Softmax>
__device__ void attend_overlapped(Rounds rounds, const LaneRows& lane, Ring<kHead>& ring, Softmax& softmax) {
  using Products = WarpgroupProducts<kHead>;
  typename Products::Weights weights;
  // Leaves the round's weights, with its values in the ring.
  const auto weigh = [&]<bool kFollows>(int round, int first_key, std::bool_constant<kFollows>) {
    typename Products::Scores scores = {};
    ring.await_keys(round);
    Products::start_scores(ring.keys_of(round), softmax.queries(), scores);
    if constexpr (kFollows) Products::start_values(ring.values_of(round - 1), weights, softmax.values);
    Products::template finish<kFollows ? 1 : 0>(scores);
    ring.release_keys(round);
    const float2 corrections = softmax.weigh(scores, first_key, lane.visible);
    ptx::pin_all(scores);
    // Its loop also keeps the assembler from moving the next wait ahead of the softmax.
    ring.await_values(round);
    if constexpr (kFollows) {
      Products::template finish<0>(softmax.values);
      ring.release_values(round - 1);
      softmax.rescale(corrections);
    }
#pragma unroll
    for (int page = 0; page < Products::kRoundPages; ++page)
      weights[page] = ptx::pinned(softmax.weights_of(scores, page));
  };
  int key = rounds.first_key;
  weigh(rounds.first, key, std::false_type{});
  for (int round = rounds.first + 1; round < rounds.end; ++round)
    weigh(round, key += rounds.key_step, std::true_type{});
  Products::start_values(ring.values_of(rounds.end - 1), weights, softmax.values);
  Products::template finish<0>(softmax.values);
  ring.release_values(rounds.end - 1);
}

// It calls after_queries() once it has finished with the queries.
template <int kHead, class AfterQueries>
__device__ void attend_to_task(const AttentionParameters& parameters, const Splits& splits, const Task& task,
                               int passed, Ring<kHead>& ring, AfterQueries after_queries) {
  using Products = WarpgroupProducts<kHead>;
  const LaneRows lane = rows_of(parameters, task);
  ptx::wait_for_copies<0>();
  ptx::fence_async_proxy();
  ptx::sync_warpgroup();
  PrefillSoftmax<Products> softmax(typename Products::Queries{}, parameters);
  if constexpr (is_wide(kHead)) {
    attend_in_turn(rounds_of<kHead>(task, passed), lane, ring, softmax);
  } else {
    attend_overlapped(rounds_of<kHead>(task, passed), lane, ring, softmax);
  }
  ptx::sync_warpgroup();
  after_queries();
  // Found again, so that they take no registers in the loop.
  const LaneRows rows = rows_of(parameters, task);
  if (splits.count == 1) return store_rows(parameters, rows, softmax);
  store_split(parameters, splits, rows, softmax);
}

template <int kHead>
__device__ void attend_to_tasks(const AttentionParameters& parameters, const Splits& splits, int turns,
                                Ring<kHead>& ring) {
  const auto stage_queries = [&](int turn) {
    if (turn == turns || !has_own_rows(ring.tasks[turn])) return;
    typename WarpgroupProducts<kHead>::Queries{}.start_copy(rows_of(parameters, ring.tasks[turn]).queries,
                                                            parameters.op.heads.dimension);
  };
  stage_queries(0);
  for (int turn = 0, passed = 0; turn < turns; passed += ring.tasks[turn++].rounds) {
    const Task& task = ring.tasks[turn];
    if (has_own_rows(task)) {
      attend_to_task(parameters, splits, task, passed, ring, [&] { stage_queries(turn + 1); });
    } else {
      stage_queries(turn + 1);
      pass_rounds(rounds_of<kHead>(task, passed), ring);
    }
  }
}

#endif

template <int kHead, bool kQuantized>
__global__ void __launch_bounds__((WarpgroupProducts<kHead>::kWarps + kLoaderWarps) * 32, 1)
    warpgroup_attention_kernel(const __grid_constant__ AttentionParameters parameters,
                               const __grid_constant__ Splits splits, const TaskOrder order) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Products = WarpgroupProducts<kHead>;
  constexpr int kQueryBytes = Products::Queries::kSharedBytes;
  static_assert(kQueryBytes + sizeof(Ring<kHead>) == warpgroup_shared_bytes(kHead, false));
  auto& ring = *reinterpret_cast<Ring<kHead>*>(dynamic_shared_memory() + kQueryBytes);

  ptx::let_next_kernel_start();
  for (int turn = warp_index(); turn < order.turns; turn += Products::kWarps + kLoaderWarps) {
    const Task task = find_task<Products>(parameters, splits, order, turn);
    if (lane_index() == 0) ring.tasks[turn] = task;
  }
  // The last warp is the least likely to have had a task to find.
  if (const unsigned index = blockDim.x - 1 - threadIdx.x; index < 2 * ring.kStages) {
    Handover& handover = (index < ring.kStages ? ring.keys : ring.values)[index % ring.kStages];
    handover.filled.initialize(kLoaderWarps * 32);
    handover.emptied.initialize(Products::kWarps);
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  if (warp_index() < Products::kWarps) {
    ptx::grow_registers<is_wide(kHead) ? 224 : (512 - kLoaderRegisters<kHead>) / 3>();
    attend_to_tasks(parameters, splits, order.turns, ring);
  } else {
    ptx::shrink_registers<kLoaderRegisters<kHead>>();
    load_tasks<kHead, kQuantized>(parameters, order.turns, ring);
  }
#endif
}

}  // namespace

void launch_warpgroup_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                                const LaunchContext& context) {
  const DeviceDescription& device = *context.device;
  const PromptLengths lengths = PromptLengths::of(arguments);
  const PromptKernel kernel = PromptKernel::on_warpgroups(op, device);
  const Splits splits(choose_prompt_splits(op, lengths, kernel, device).count, kernel.tile.round_pages,
                      /*shared_by_run=*/true, op, arguments.tokens(), context);
  const AttentionParameters parameters{op, arguments};
  with_padded_head(op, [&]<class Head>(Head) {
    constexpr int kHead = Head::value;
    using Products = WarpgroupProducts<kHead>;
    const bool quantized = is_quantized(op.kv_format);
    const TileRange tiles = tiles_of<Products::kRows>(op, arguments);
    const int tasks = (tiles.end - tiles.first) * op.heads.kv_heads;
    const int blocks = splits.count > 1 ? tasks : warpgroup_blocks(op, lengths, tasks, device);
    launch(quantized ? warpgroup_attention_kernel<kHead, true> : warpgroup_attention_kernel<kHead, false>,
           {dim3(blocks, splits.count), (Products::kWarps + kLoaderWarps) * 32,
            warpgroup_shared_bytes(kHead, quantized)},
           context, parameters, splits, TaskOrder{tiles.end, tasks, ceil_div(tasks, blocks)});
  });
  if (splits.count > 1) merge_by_columns(parameters, splits, context);
}

}  // namespace nybble::cuda
