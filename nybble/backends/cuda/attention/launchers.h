// The attention kernels' entry points and launch shapes. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/ops/attention.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

constexpr int kAttentionWarps = 4;
constexpr int kAttentionStages = 2;
constexpr int kQueryRows = 16;  // of one warp: the height of a tensor-core product
constexpr int kLargestHead = 128;
constexpr int kMostSplits = 32;

// Kernels exist for heads of 64 and 128; smaller heads are padded with zeros on the way in.
constexpr int padded_head(int dimension) { return dimension <= 64 ? 64 : kLargestHead; }

// Each warp loads one page of keys and one of values for each stage.
constexpr int attention_shared_bytes(int dimension) {
  return kAttentionStages * kAttentionWarps * 2 * kPageTokens * padded_head(dimension) * 2;
}

// Blocks that the decode kernel gives each token before it splits the keys.
inline int decode_blocks_per_token(const AttentionOp& op) {
  return op.heads.kv_heads * ceil_div(op.heads.group(), kQueryRows);
}

// Splitting fills the GPU when tokens are few. It cannot depend on the context's length, which a captured
// graph reads from memory; a short window is cheaper whole than split and merged.
inline int decode_splits(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  if (op.window > 0 && op.window <= 256) return 1;
  const int64_t splits = 2 * int64_t{device.processors} / (tokens * decode_blocks_per_token(op));
  return static_cast<int>(std::clamp<int64_t>(splits, 1, kMostSplits));
}

// Each split leaves float32 [dimension] weighted values, and its largest score and sum, for each query head.
inline int64_t decode_workspace_bytes(const AttentionOp& op, const DeviceDescription& device) {
  const int64_t most_partials = 2 * device.processors / decode_blocks_per_token(op);
  return most_partials * op.heads.query_heads * (op.heads.dimension + 2) * 4;
}

void launch_decode_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                             const LaunchContext& context);
void launch_prefill_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                              const LaunchContext& context);

}  // namespace nybble::cuda
