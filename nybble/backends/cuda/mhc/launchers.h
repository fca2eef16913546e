// mHC on the GPU. Plain C++, shared by planner and launchers.
//
// Pre must see a token's whole residual before it can collapse any of it, and its projection is too large to
// read again for every few tokens. So a warp keeps the projection of 32 hidden columns in shared memory and
// takes tokens through it 8 at a time, and the kernels differ in how the warps' sums meet.
#pragma once

#include <algorithm>

#include "nybble/ops/mhc.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda::mhc {

constexpr int kTileTokens = 8;
constexpr int kWarpColumns = 32;

constexpr int kMixingMixes = kMhcMixes - kMhcStreams;  // those for post and the combination

// Sums over some of the columns, for a tile of tokens.
struct alignas(16) CollapseSums {
  float mixes[kTileTokens][kMhcStreams];
  float squares[kTileTokens];
  float collapsed_squares[kTileTokens];  // of the tile before, in a cluster; otherwise never written or used
};

struct TileSums {
  CollapseSums collapse;
  float mixing[kTileTokens][kMixingMixes];
};

constexpr int kPostWeightsBytes = 2 * kTileTokens * kMixingMixes * int{sizeof(float)};

template <class Op>
constexpr int kMixes = std::is_same_v<Op, MhcHeadOp> ? kMhcStreams : kMhcMixes;

template <class Op>
constexpr int warp_shared_bytes() {
  return round_up(kMixes<Op>, 8) * kMhcStreams * kWarpColumns * sizeof(float) + sizeof(TileSums);
}

// One launch. A cluster's blocks share the columns, and send each other their sums.
constexpr int kMostClusterWarps = 16;        // in a block
constexpr int kClusterControlBytes = 10752;  // small enough that Hopper runs two blocks at hidden 4096
constexpr int64_t cluster_warps(int64_t hidden) {
  return ceil_div(hidden, kWideClusterBlocks * kWarpColumns);
}

template <class Op>
constexpr int64_t cluster_shared_bytes(int64_t hidden) {
  return kClusterControlBytes + cluster_warps(hidden) * warp_shared_bytes<Op>();
}

// A cluster stays within a group of 16 or more multiprocessors, and one of a GPU's groups is often smaller.
inline int cluster_places(const DeviceDescription& device) {
  return std::max(1, device.processors / kWideClusterBlocks - 1);
}

// Each cluster takes one tile, and tiles shrink so that few tokens still use every place.
constexpr int kMostClusterTokens = 65535 * kTileTokens;  // the grid's limit
template <class Op>
void launch_cluster(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context);

// As many clusters as fit take all the tiles in turn.
template <class Op>
void launch_persistent(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context);

// Two launches. Sums go through the workspace, as TileSums [tiles, slices], and the residual is read again.
constexpr int kSliceWarps = 4;
constexpr int kWidestSplit = 16384;
constexpr int64_t slices(int64_t hidden) { return ceil_div(hidden, kSliceWarps * kWarpColumns); }

template <class Op>
constexpr int slice_shared_bytes() {
  return kPostWeightsBytes + kSliceWarps * warp_shared_bytes<Op>();
}

template <class Op>
void launch_split(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context);

void launch_post(const MhcPostOp& op, const MhcPostOp::Arguments& arguments, const LaunchContext& context);
void launch_sinkhorn(const MhcSinkhornOp& op, const MhcSinkhornOp::Arguments& arguments,
                     const LaunchContext& context);

}  // namespace nybble::cuda::mhc
