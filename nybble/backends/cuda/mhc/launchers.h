// mHC on the GPU. Plain C++, shared by planner and launchers.
//
// Pre must see a token's whole residual before it can collapse any of it, and its projection is too large to
// read again for every few tokens. So a warp keeps the projection of 32 hidden columns in shared memory and
// takes tokens through it 8 at a time, and the two kernels differ in how the warps' sums meet.
#pragma once

#include "nybble/ops/mhc.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda::mhc {

constexpr int kTileTokens = 8;
constexpr int kWarpColumns = 32;

// Sums over some of the columns, for a tile of tokens.
struct alignas(16) TileSums {
  float mixes[kTileTokens][kMhcMixes];
  float squares[kTileTokens];
};

template <class Op>
constexpr int kMixes = std::is_same_v<Op, MhcHeadOp> ? kMhcStreams : kMhcMixes;

template <class Op>
constexpr int kWarpSharedBytes = round_up(kMixes<Op>, 8) * kMhcStreams* kWarpColumns* int{sizeof(float)} +
                                 int{sizeof(TileSums)};

// One launch. A cluster's blocks share the columns, and send each other their sums.
constexpr int kMostClusterWarps = 16;  // in a block
constexpr int kClusterControlBytes = 8 * 1024;
constexpr int64_t cluster_warps(int64_t hidden) {
  return ceil_div(hidden, kWideClusterBlocks * kWarpColumns);
}

template <class Op>
constexpr int64_t cluster_shared_bytes(int64_t hidden) {
  return kClusterControlBytes + cluster_warps(hidden) * kWarpSharedBytes<Op>;
}

template <class Op>
void launch_cluster(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context);

// Two launches. Sums go through the workspace, as TileSums [tiles, slices], and the residual is read again.
constexpr int kSliceWarps = 4;
constexpr int kWidestSplit = 16384;
constexpr int64_t slices(int64_t hidden) { return ceil_div(hidden, kSliceWarps * kWarpColumns); }

template <class Op>
void launch_split(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context);

void launch_post(const MhcPostOp& op, const MhcPostOp::Arguments& arguments, const LaunchContext& context);
void launch_sinkhorn(const MhcSinkhornOp& op, const MhcSinkhornOp::Arguments& arguments,
                     const LaunchContext& context);

}  // namespace nybble::cuda::mhc
