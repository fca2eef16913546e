// The MoE kernels' entry points and launch shapes. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/backends/cuda/moe/workspace.h"
#include "nybble/backends/cuda/product/spread_shape.h"
#include "nybble/ops/moe.h"

namespace nybble::cuda {

constexpr int kMostExperts = 1024;
constexpr int kMostExpertsInRegisters = 256;  // with more, each choice reads the logits again
constexpr int kMostTopK = 32;                 // a shared expert counts as one

inline bool routes_slowly(const MoeOp& op) { return op.router_experts() > kMostExpertsInRegisters; }

// Then weights that are fetched before the routing are more often of use than not.
inline bool takes_most_experts(const MoeOp& op, int64_t tokens) {
  return op.expert_map_size == 0 && 2 * op.expected_experts(tokens) > static_cast<double>(op.experts());
}

void launch_direct_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

// Warps of the direct gate and up kernel that share a strip. Several tokens' blocks are narrower if that lets
// all run at once.
inline int direct_gate_up_warps(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr int64_t kResidentWarps = 40;
  const int64_t blocks = tokens * op.slots() * StripGeometry::of(op.gate_up).strips;
  const int warps = warps_per_strip(op.gate_up, blocks, 1, device);
  const auto fitting = static_cast<int>(kResidentWarps * device.processors / blocks);
  return tokens > 1 && is_fp4(op.gate_up.format) && fitting >= 3 ? std::min(warps, fitting) : warps;
}

// The direct down kernel's static shared memory, padded to where the dynamic part may start.
constexpr int kDirectRoutingBytes = round_up(kMostTopK * 8 + kStripRows * 4, 1024);

// Warps of the direct down kernel that share one assignment's strip.
inline int direct_down_parts(const MoeOp& op, const DeviceDescription& device) {
  const int64_t affordable =
      (device.shared_memory_per_block - kDirectRoutingBytes) / strip_ring_bytes(staged_format(op.down), 1);
  const auto warps = static_cast<int>(std::min<int64_t>(kMostStripWarps, affordable));
  return std::clamp(warps / op.slots(), 1, StripGeometry::of(op.down).tiles);
}

struct SpreadMoeShape {
  SpreadShape gate_up;
  SpreadShape down;
  int gate_up_blocks;
  int down_blocks;
  int outputs;  // strips of the output that a block of the down product takes

  static SpreadMoeShape of(const MoeOp& op, int tokens, const DeviceDescription& device) {
    const int assignments = tokens * op.slots();
    const int gated_strips = assignments * StripGeometry::of(op.gate_up).strips;
    const int gated = ceil_div(gated_strips, device.processors);
    const int output_strips = StripGeometry::of(op.down).strips;
    const int outputs = ceil_div(output_strips, device.processors);
    // A block's gated strips are of at most two tokens.
    return {SpreadShape::of(op.gate_up, gated, 1, std::min(tokens, 2), device),
            SpreadShape::of(op.down, outputs * assignments, 1, assignments, device),
            ceil_div(gated_strips, gated), ceil_div(output_strips, outputs), outputs};
  }
};

void launch_spread_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);
void launch_streamed_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context);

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
