// One block routes all of a few tokens, and groups them by expert in its shared memory. Every block finds the
// same groups, so blocks can share out the work without a routing launch or a word between them.
#pragma once

#include "nybble/backends/cuda/block_scan.cuh"
#include "nybble/backends/cuda/moe/routers.cuh"
#include "nybble/backends/cuda/moe/streamed_shape.h"

namespace nybble::cuda {

// At the start of shared memory.
__device__ inline TokenTile* token_tiles() { return reinterpret_cast<TokenTile*>(dynamic_shared_memory()); }

// Positions are those of GroupedWorkspace, with each expert's tokens in ascending order.
class BlockRouting {
 public:
  __device__ explicit BlockRouting(const RoutingLayout& layout) : layout_(layout) {}

  // It ends with a barrier.
  __device__ void clear() const {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < layout_.experts; expert += blockDim.x) masks()[expert] = 0;
    __syncthreads();
  }

  // It ends with a barrier.
  template <class Router>
  __device__ void choose(const Router& router, int tokens) const {
    static_assert(kMostStreamedTokens <= kStreamedWarps);
    if (const int token = warp_index(); token < tokens) {
      const Slot slot = router.route(token);
      if (lane_index() < router.slots()) {
        slots()[token * router.slots() + lane_index()] = slot;
        if (!is_empty_slot<Router>(slot.expert)) atomicOr(masks() + slot.expert, 1U << token);
      }
    }
    __syncthreads();
  }

  // Gives the number of tiles. It ends with a barrier.
  __device__ int group() const {
    int2 placed{};  // positions and tiles
#pragma unroll 1
    for (int first = 0; first < layout_.experts; first += blockDim.x) {
      const int expert = first + threadIdx.x;
      const uint32_t mask = expert < layout_.experts ? masks()[expert] : 0;
      const unsigned count = __popc(mask);
      const Scan scan =
          scan_block({static_cast<int>(count), static_cast<int>(ceil_div(count, kStreamedTileTokens))});
      if (mask != 0) place(expert, mask, placed.x + scan.earlier.x, placed.y + scan.earlier.y);
      placed = {placed.x + scan.total.x, placed.y + scan.total.y};
      __syncthreads();
    }
    return placed.y;
  }

  // What the down product and the combine need.
  __device__ void publish(const GroupedWorkspace& workspace, int tiles, int token_slots, int tokens) const {
    if (threadIdx.x == 0) *workspace.tile_count = tiles;
#pragma unroll 1
    for (int index = threadIdx.x; index < tiles; index += blockDim.x)
      workspace.tiles[index] = token_tiles()[index];
#pragma unroll 1
    for (unsigned assignment = threadIdx.x; assignment < tokens * token_slots; assignment += blockDim.x) {
      const auto [expert, weight] = slots()[assignment];
      const uint32_t earlier_tokens = (1U << assignment / token_slots) - 1;
      workspace.positions[assignment] = expert == kNoExpert ? -1
                                                            : at<int>(layout_.first_rows)[expert] +
                                                                  __popc(masks()[expert] & earlier_tokens);
      workspace.routing_weights[assignment] = weight;
    }
  }

  __device__ int token_at(int position) const { return at<int>(layout_.sources)[position]; }

 private:
  template <class Element>
  __device__ static Element* at(int offset) {
    return reinterpret_cast<Element*>(dynamic_shared_memory() + offset);
  }
  __device__ uint32_t* masks() const { return at<uint32_t>(layout_.masks); }
  __device__ Slot* slots() const { return at<Slot>(layout_.slots); }

  __device__ void place(int expert, uint32_t mask, int position, int tile) const {
    at<int>(layout_.first_rows)[expert] = position;
#pragma unroll 1
    for (unsigned rank = 0; mask != 0; ++rank, ++position, mask &= mask - 1) {
      at<int>(layout_.sources)[position] = __ffs(static_cast<int>(mask)) - 1;
      if (rank % kStreamedTileTokens == 0)
        token_tiles()[tile++] = {expert, position, min(__popc(mask), kStreamedTileTokens)};
    }
  }

  const RoutingLayout& layout_;
};

}  // namespace nybble::cuda
