// How the kernels for prompts share out a step. Such a step is never a graph, so its launches may depend on
// its lengths. Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/backends/cuda/attention/launchers.h"

namespace nybble::cuda {

inline int64_t within_window(const AttentionOp& op, int64_t keys) {
  return op.window > 0 ? std::min<int64_t>(op.window, keys) : keys;
}

// A step's prompts together.
struct PromptLengths {
  int64_t tokens;
  int64_t runs;
  int64_t longest_run;
  int64_t longest_context;  // of tokens before a run

  static PromptLengths of(const AttentionOp::Arguments& arguments);
};

// What sets the two kernels' speeds apart.
struct PromptKernel {
  TileSize tile;
  int64_t resident_blocks;  // on the whole GPU
  double microseconds_per_key;

  static PromptKernel on_warps(const AttentionOp& op, const DeviceDescription& device);
  static PromptKernel on_warpgroups(const AttentionOp& op, const DeviceDescription& device);
};

struct PromptSplits {
  int count;  // blocks that share a tile's keys
  double microseconds;
};

// The count that is estimated to be fastest, among those that the workspace holds. It is 1 without a context.
PromptSplits choose_prompt_splits(const AttentionOp& op, const PromptLengths& lengths,
                                  const PromptKernel& kernel, const DeviceDescription& device);

// It holds a few waves of blocks' partial results, however long the contexts are.
int64_t prompt_workspace_bytes(const AttentionOp& op, int64_t tokens, const PromptKernel& kernel);

// For a few tokens. The decode kernel starts sooner than tiles do, but reads the keys again for each token.
bool decodes_faster(const AttentionOp& op, const PromptLengths& lengths, const DeviceDescription& device);

// The blocks of warpgroups among which `tasks` unsplit tiles are dealt, at most kMostBlockTasks to each.
int warpgroup_blocks(const AttentionOp& op, const PromptLengths& lengths, int tasks,
                     const DeviceDescription& device);

}  // namespace nybble::cuda
