// The tiles that a block of warpgroups works through. It finds them all before it waits for the previous
// kernel, and keeps them in shared memory, since no warp has registers to spare.
#pragma once

#include "nybble/backends/cuda/attention/prefill_block.cuh"

namespace nybble::cuda {

// One KV head's tile, over every `splits`-th round of its keys, from round blockIdx.y.
struct Task {
  Tile tile;
  int kv_head;
  int first_position;  // of the tile's run
  KeyRange keys;
  int splits;
  int rounds;  // 0 if it is idle
};
static_assert(sizeof(Task) == kTaskBytes);

// Tasks are numbered from the step's last tile back, because later rows see more keys.
struct TaskOrder {
  int end_tile;
  int count;
  int turns;  // the most that a block has

  // Every other turn goes through the blocks backwards, which evens out tiles that get steadily shorter.
  __device__ int index(int turn) const {
    return turn * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
};

// A whole warp calls it.
template <class Products>
__device__ Task find_task(const AttentionParameters& parameters, const Splits& splits, const TaskOrder& order,
                          int turn) {
  const int index = order.index(turn);
  if (index >= order.count) return {};
  const int kv_heads = parameters.op.heads.kv_heads;
  const Tile tile = find_tile<Products::kRows>(parameters, order.end_tile - 1 - index / kv_heads);
  if (tile.first_row >= tile.rows) return {};
  const int first_position = parameters.arguments.batch.positions[tile.run_start];
  const int busy = splits.busy(parameters.op, first_position);
  if (blockIdx.y >= busy) return {};
  const KeyRange keys = keys_of<Products::kRows>(parameters, tile, first_position);
  const int rounds =
      ceil_div(ceil_div(keys.end, kPageTokens) - keys.first / kPageTokens, Products::kRoundPages);
  return {tile,           index % kv_heads,
          first_position, keys,
          busy,           ceil_div(rounds - static_cast<int>(blockIdx.y), busy)};
}

}  // namespace nybble::cuda
