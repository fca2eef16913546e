// The attention kernels' entry points and launch shapes. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/ops/attention.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

constexpr int kAttentionWarps = 4;
constexpr int kPrefillRows = 16;  // of one warp: the height of a tensor-core product
constexpr int kDecodeHeads = 8;   // of one warp: its width
constexpr int kLargestHead = 256;
constexpr int kFewSplits = 32;  // so many are merged faster, by a kernel of their own
constexpr int kMostSplits = 144;

// Kernels exist for heads of 64, 128 and 256; smaller heads are padded with zeros on the way in.
constexpr int padded_head(int dimension) {
  return dimension <= 64 ? 64 : dimension <= 128 ? 128 : kLargestHead;
}

// A tile's sums for such heads take half of its registers, so its queries stay in shared memory.
constexpr bool is_wide(int head) { return head > 128; }

// Beside the pages.
constexpr int rope_attention_shared_bytes(int head) { return (is_wide(head) ? 10 : 5) * 1024; }

// The warps of a block that have rows, and the pages that it takes at a time.
struct TileSize {
  int warps;
  int round_pages;

  [[nodiscard]] constexpr int rows() const { return warps * kPrefillRows; }
};

// With wide heads, only two pages a round fit in the 99 KiB of many GPUs.
constexpr TileSize warp_tile(int head) { return {kAttentionWarps, is_wide(head) ? 2 : 4}; }
constexpr TileSize warpgroup_tile(int head) { return {is_wide(head) ? 8 : 12, 4}; }

// One KV head's keys and values of a page, with their block scales.
constexpr int shared_page_bytes(int head, int bits, int block = 0) {
  return 2 * kPageTokens * (head * bits / 8 + (block > 0 ? head / block : 0));
}

// mxfp8 is the widest quantised format.
constexpr int quantized_page_bytes(int head) {
  return shared_page_bytes(head, 8, block_size(KvFormat::kMxfp8));
}

// The next round loads while the block works on this one, which is bf16 by then.
inline int prefill_shared_bytes(const AttentionOp& op) {
  const int head = padded_head(op.heads.dimension);
  const TileSize tile = warp_tile(head);
  const int bf16_bytes = shared_page_bytes(head, 16);
  return tile.round_pages *
             (bf16_bytes + (is_quantized(op.kv_format) ? quantized_page_bytes(head) : bf16_bytes)) +
         (is_wide(head) ? tile.rows() * head * 2 : 0);
}

constexpr int warpgroup_stages(int head) { return is_wide(head) ? 2 : 4; }
constexpr int warpgroup_stored_stages(int head) { return is_wide(head) ? 1 : 2; }

constexpr int kMostBlockTasks = 32;  // see warpgroup_tasks.cuh
constexpr int kTaskBytes = 40;

// The queries, the tasks, the stages as bf16 with their four barriers, and quantised rounds as they are
// stored.
constexpr int warpgroup_shared_bytes(int head, bool quantized) {
  const TileSize tile = warpgroup_tile(head);
  return tile.rows() * head * 2 + kMostBlockTasks * kTaskBytes +
         warpgroup_stages(head) * (tile.round_pages * shared_page_bytes(head, 16) + 32) +
         (quantized ? warpgroup_stored_stages(head) * tile.round_pages * quantized_page_bytes(head) : 0);
}

// Blocks that the decode kernel gives each token before it splits the keys.
inline int decode_blocks_per_token(const AttentionOp& op) {
  return op.heads.kv_heads * ceil_div(op.heads.group(), kDecodeHeads);
}

// Pages that a warp has room for. Many tokens do best with many small blocks. The kernel that does RoPE has
// few blocks, so each keeps more small pages in flight, as far as Turing's 64 KiB allow.
constexpr int decode_stages(int page_bytes, bool does_rope) {
  if (page_bytes > 8 * 1024) return 1;
  return does_rope ? std::clamp(13 * 1024 / page_bytes, 2, 4) : 2;
}

// Blocks that start early go wherever there is room, so they crowd onto the first multiprocessors to come
// free, which then read too slowly. With this much shared memory each, only an even share fits on any.
inline int spreading_shared_bytes(int64_t blocks, const DeviceDescription& device) {
  if (!device.has(Feature::kDependentLaunch)) return 0;
  return static_cast<int>(device.shared_memory_per_block / (ceil_div(blocks, device.processors) + 1));
}

// Such a window is cheaper whole than split and merged.
inline bool has_short_window(const AttentionOp& op) { return op.window > 0 && op.window <= 256; }

struct DecodeShape {
  int splits = 1;  // blocks that share a KV head's keys
  int shared_bytes = 0;
  bool starts_early = false;  // see AttentionParameters
};

// It cannot depend on the contexts' lengths, which a captured graph reads from memory.
inline DecodeShape decode_shape(const AttentionOp& op, int64_t tokens, bool does_rope,
                                const DeviceDescription& device) {
  const int64_t blocks = tokens * decode_blocks_per_token(op);
  DecodeShape shape;
  const int head = padded_head(op.heads.dimension);
  const int page_bytes = shared_page_bytes(head, code_bits(op.kv_format), block_size(op.kv_format));
  shape.shared_bytes = kAttentionWarps * decode_stages(page_bytes, does_rope) * page_bytes;
  // Splitting fills the GPU once when tokens are few.
  if (!has_short_window(op)) {
    const int block_bytes = shape.shared_bytes + (does_rope ? rope_attention_shared_bytes(head) : 0);
    const int64_t resident = 2 * block_bytes < device.shared_memory_per_block ? 2 : 1;
    // Models with wide heads have as few as two for keys.
    const int most = is_wide(head) ? kMostSplits : kFewSplits;
    shape.splits = static_cast<int>(std::clamp<int64_t>(resident * device.processors / blocks, 1, most));
  }
  shape.starts_early = blocks <= 2 * int64_t{device.processors};
  if (shape.starts_early) {
    shape.shared_bytes = std::max(shape.shared_bytes, spreading_shared_bytes(blocks * shape.splits, device));
  }
  return shape;
}

// What a split leaves for each query head: float32 [dimension] weighted values, a score and a sum.
inline int64_t partial_bytes(const AttentionOp& op) { return int64_t{op.heads.dimension + 2} * 4; }

inline int64_t decode_workspace_bytes(const AttentionOp& op, const DeviceDescription& device) {
  const int64_t most_partials = 2 * device.processors / decode_blocks_per_token(op);
  return most_partials * op.heads.query_heads * partial_bytes(op);
}

struct TileShape {
  int splits = 1;  // blocks that share a tile's keys
  int shared_bytes = 0;
};

// As many as their registers allow. Each has one round in flight, so together they hide the memory's latency.
constexpr int draft_blocks_per_processor(int head, int compute_capability) {
  return head == 64 && compute_capability < 100 ? 3 : 2;
}

// Before the keys are split, if every run is as long as was planned for.
inline int64_t tile_blocks(const AttentionOp& op, int64_t tokens, TileSize tile) {
  const int64_t run = op.longest_run > 0 ? std::min<int64_t>(op.longest_run, tokens) : tokens;
  return ceil_div(tokens, run) * ceil_div(run * op.heads.group(), tile.rows()) * op.heads.kv_heads;
}

inline TileShape draft_shape(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  TileShape shape{1, prefill_shared_bytes(op)};
  if (op.longest_run <= 1 || has_short_window(op)) return shape;
  const int head = padded_head(op.heads.dimension);
  const int64_t resident = std::clamp<int64_t>(device.shared_memory_per_block / shape.shared_bytes, 1,
                                               draft_blocks_per_processor(head, device.compute_capability));
  const int64_t blocks = tile_blocks(op, tokens, warp_tile(head));
  shape.splits = static_cast<int>(std::clamp<int64_t>(resident * device.processors / blocks, 1, kMostSplits));
  shape.splits -= shape.splits / 8;  // which leaves room for the neighbouring kernels to overlap this one
  return shape;
}

// Blocks that split are all resident at once.
inline int64_t draft_workspace_bytes(const AttentionOp& op, const DeviceDescription& device) {
  const int64_t blocks =
      int64_t{draft_blocks_per_processor(padded_head(op.heads.dimension), device.compute_capability)} *
      device.processors;
  return blocks * kAttentionWarps * kPrefillRows * partial_bytes(op);
}

// Only this launcher runs the rope. The others leave AttentionOp::rope to their caller.
void launch_rope_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                           const LaunchContext& context);
void launch_decode_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                             const LaunchContext& context);
void launch_draft_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                            const LaunchContext& context);
void launch_prefill_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                              const LaunchContext& context);
void launch_warpgroup_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                                const LaunchContext& context);

}  // namespace nybble::cuda
