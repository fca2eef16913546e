// The MoE kernels' entry points and launch shapes. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/backends/cuda/moe/workspace.h"
#include "nybble/ops/moe.h"

namespace nybble::cuda {

constexpr int kMostExperts = 1024;
constexpr int kMostTopK = 32;  // a shared expert counts as one

void launch_direct_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// The direct down kernel's static shared memory, padded to where the dynamic part may start.
constexpr int kDirectRoutingBytes = round_up(kMostTopK * 8 + kStripRows * 4, 1024);

// Warps of the direct down kernel that share one assignment's strip.
inline int direct_down_parts(const MoeOp& op, const DeviceDescription& device) {
  const int64_t affordable =
      (device.shared_memory_per_block - kDirectRoutingBytes) / strip_ring_bytes(staged_format(op.down), 1);
  const auto warps = static_cast<int>(std::min<int64_t>(kMostStripWarps, affordable));
  return std::clamp(warps / op.slots(), 1, StripGeometry::of(op.down).tiles);
}

// kTokens is 8, 16, 32 or 64.
template <int kTokens>
void launch_grouped_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

template <bool kFp8>
void launch_pipelined_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// kTokens is 16 or 64.
template <int kTokens>
void launch_native_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// kTokens is 16 or 64.
template <int kTokens>
void launch_grouped_fp8_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

void launch_tcgen05_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// The steps before and after the grouped products.
void launch_routing(const MoeOp& op, const MoeOp::Arguments& arguments, int tile_tokens,
                    const GroupedWorkspace& workspace, const LaunchContext& context);
void launch_combine(const MoeOp& op, const MoeOp::Arguments& arguments, const GroupedWorkspace& workspace,
                    const LaunchContext& context);

}  // namespace nybble::cuda
