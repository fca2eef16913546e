// Latent attention's entry points and launch shapes. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/ops/latent.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

// The kernels see a row as parts of 64 columns. Each has a scale of its own, but for the last, which is
// rotated.
constexpr int kLatentColumns = 512;
constexpr int kLatentPartColumns = LatentRow::kBlock;
constexpr int kLatentParts = kLatentColumns / kLatentPartColumns;

// What a block takes at a time.
struct LatentTile {
  int heads;
  int rows;  // a round

  [[nodiscard]] int64_t count(const LatentAttentionOp& op, int64_t tokens) const {
    return tokens * ceil_div(op.heads, heads);
  }
};

constexpr LatentTile kLatentWarpTile{16, 32};
constexpr LatentTile kLatentWarpgroupTile{64, 64};
constexpr int kMostLatentSplits = 32;

// A round as it is stored, each warp's share of its scores, and room for their softmax.
constexpr int latent_warps_shared_bytes(KvFormat format) {
  const int stored_bytes = kLatentColumns + (is_quantized(format) ? kLatentPartColumns : kLatentColumns);
  return kLatentWarpTile.rows * (stored_bytes + kLatentParts * kLatentWarpTile.heads * 4) + 2048;
}

// The queries and two rounds as bf16, two rounds' weights, and barriers.
constexpr int kLatentWarpgroupsSharedBytes = (3 * 64 + 2 * 10 + 1) * 1024;

// Blocks that share the rows of a token's tile of heads, so that few tokens give each multiprocessor one.
// More would cost the merge what they save. It cannot depend on the contexts' lengths, which a captured graph
// reads from memory.
inline int latent_splits(const LatentAttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const bool bounded = op.shape.ratio == 0 || op.shape.indexed();
  const int rounds = bounded ? ceil_div(op.shape.window + op.top_k, kLatentWarpTile.rows) : kMostLatentSplits;
  return static_cast<int>(std::clamp<int64_t>(device.processors / kLatentWarpTile.count(op, tokens), 1,
                                              std::min(rounds, kMostLatentSplits)));
}

// A block that has a split leaves float32 weighted rows, and a score and a sum, for each of its heads.
inline int64_t latent_workspace_bytes(const DeviceDescription& device) {
  return int64_t{device.processors} * kLatentWarpTile.heads * (kLatentColumns + 2) * 4;
}

void launch_latent_attention_warps(const LatentAttentionOp& op, const LatentAttentionOp::Arguments& arguments,
                                   const LaunchContext& context);
void launch_latent_attention_warpgroups(const LatentAttentionOp& op,
                                        const LatentAttentionOp::Arguments& arguments,
                                        const LaunchContext& context);

}  // namespace nybble::cuda
