// The MoE kernels' entry points, launch shapes and workspaces. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/ops/moe.h"

namespace nybble::cuda {

constexpr int kMostExperts = 1024;
constexpr int kMostTopK = 32;

// An assignment is one token's use of one expert, numbered token · top_k + slot.

void launch_direct_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// Warps of the direct down kernel that share one assignment's strip.
inline int direct_down_parts(const MoeOp& op) {
  return std::clamp(kMostStripWarps / op.top_k, 1, StripGeometry::of(op.down).tiles);
}

// kTokens is 8, 16, 32 or 64.
template <int kTokens>
void launch_grouped_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// A run of assignments, in expert order, that one block multiplies by one expert.
struct alignas(16) TokenTile {
  int32_t expert;
  int32_t first;
  int32_t count;  // 0 in tiles past the last
};

// Byte offsets into the grouped kernels' workspace.
struct GroupedWorkspace {
  int64_t most_tiles;
  int64_t activated = 0;    // bf16 [assignments in expert order, width]
  int64_t expert_outputs;   // bf16 [assignments, hidden]
  int64_t experts;          // int32 [assignments]
  int64_t routing_weights;  // float32 [assignments]
  int64_t order;            // int32 [assignments], the assignments in expert order
  int64_t tiles;            // TokenTile [most_tiles]
  int64_t bytes;

  GroupedWorkspace(const MoeOp& op, int64_t tokens, int tile_tokens) {
    const int64_t assignments = tokens * op.top_k;
    const int64_t partial_tiles = std::min(assignments, op.experts());
    most_tiles = partial_tiles + (assignments - partial_tiles) / tile_tokens;
    const auto after = [](int64_t offset, int64_t size) { return offset + round_up(size, 256); };
    expert_outputs = after(activated, assignments * op.width() * 2);
    experts = after(expert_outputs, assignments * op.hidden() * 2);
    routing_weights = after(experts, assignments * 4);
    order = after(routing_weights, assignments * 4);
    tiles = after(order, assignments * 4);
    bytes = after(tiles, most_tiles * int64_t{sizeof(TokenTile)});
  }
};

// The steps before and after the grouped products.
void launch_routing(const MoeOp& op, const MatrixView& router_logits, int tile_tokens,
                    const LaunchContext& context);
void launch_combine(const MoeOp& op, const MatrixView& output, const GroupedWorkspace& workspace,
                    const LaunchContext& context);

}  // namespace nybble::cuda
