#include "nybble/backends/cuda/attention/prompt_shape.h"

namespace nybble::cuda {
namespace {

// Each is one query head of one token, over one split's keys.
int64_t most_partials(const AttentionOp& op, int64_t tokens, const PromptKernel& kernel) {
  constexpr int64_t kMostWaves = 4;
  if (has_short_window(op)) return 0;
  return std::min(tokens * op.heads.query_heads * (kMostSplits / 2),
                  kMostWaves * kernel.resident_blocks * kernel.tile.rows());
}

int64_t most_keys(const AttentionOp& op, const PromptLengths& lengths) {
  return within_window(op, lengths.longest_context + lengths.longest_run);
}

// The lesser of two bounds, each of which is exact for some steps.
int64_t count_tiles(const AttentionOp& op, const PromptLengths& lengths, TileSize tile) {
  const int64_t group = op.heads.group();
  return op.heads.kv_heads * std::min(lengths.runs * ceil_div(lengths.longest_run * group, tile.rows()),
                                      lengths.tokens * group / tile.rows() + lengths.runs);
}

}  // namespace

PromptLengths PromptLengths::of(const AttentionOp::Arguments& arguments) {
  const RaggedBatch& batch = arguments.batch;
  return {arguments.tokens(), batch.sequences - arguments.first_sequence(),
          batch.longest_prompt > 0 ? batch.longest_prompt : arguments.tokens(), batch.longest_prompt_context};
}

PromptKernel PromptKernel::on_warps(const AttentionOp& op, const DeviceDescription& device) {
  return {warp_tile(op.heads.dimension), 2 * int64_t{device.processors},
          (is_wide(op.heads.dimension) ? 3 : 1.5) / 64};
}

PromptKernel PromptKernel::on_warpgroups(const AttentionOp& op, const DeviceDescription& device) {
  const int head = padded_head(op.heads.dimension);
  return {warpgroup_tile(head), device.processors, (is_wide(head) ? 1.7 : 1.3) / 64};
}

PromptSplits choose_prompt_splits(const AttentionOp& op, const PromptLengths& lengths,
                                  const PromptKernel& kernel, const DeviceDescription& device) {
  constexpr double kBlockMicroseconds = 3;  // to load the queries and store the results
  constexpr double kMergeMicroseconds = 2;
  constexpr double kMergeMicrosecondsPerSplit = 0.06;
  const int64_t round_keys = int64_t{kernel.tile.round_pages} * kPageTokens;
  const int64_t rounds =
      ceil_div(within_window(op, lengths.longest_context + ceil_div(lengths.longest_run, 2)), round_keys);
  const int64_t tiles = count_tiles(op, lengths, kernel.tile);
  const int64_t rows = lengths.tokens * op.heads.query_heads;
  const auto estimate = [&](int count) {
    const double block = kBlockMicroseconds + static_cast<double>(ceil_div(rounds, count) * round_keys) *
                                                  kernel.microseconds_per_key;
    const double merge =
        kMergeMicroseconds + kMergeMicrosecondsPerSplit * count +
        roofline_microseconds(device, static_cast<double>(rows * count * partial_bytes(op)), 0);
    return PromptSplits{count, static_cast<double>(ceil_div(tiles * count, kernel.resident_blocks)) * block +
                                   (count > 1 ? merge : 0)};
  };
  const int64_t most = std::min(most_partials(op, lengths.tokens, kernel) / rows,
                                within_window(op, lengths.longest_context) / round_keys + 1);
  PromptSplits best = estimate(1);
  for (int count = 2; count <= most; ++count) {
    if (const PromptSplits other = estimate(count); other.microseconds < best.microseconds) best = other;
  }
  return best;
}

int64_t prompt_workspace_bytes(const AttentionOp& op, int64_t tokens, const PromptKernel& kernel) {
  return most_partials(op, tokens, kernel) * partial_bytes(op);
}

bool decodes_faster(const AttentionOp& op, const PromptLengths& lengths, const DeviceDescription& device) {
  constexpr int64_t kMostKeysPerProcessor = 1024;
  return lengths.tokens * decode_blocks_per_token(op) * most_keys(op, lengths) <=
         kMostKeysPerProcessor * device.processors;
}

// A block loads its next task while it works on one, but cannot take work from a block that falls behind. So
// long tiles get a block each.
int warpgroup_blocks(const AttentionOp& op, const PromptLengths& lengths, int tasks,
                     const DeviceDescription& device) {
  constexpr int64_t kShortTileKeys = 1024;
  if (most_keys(op, lengths) > kShortTileKeys) return tasks;
  return std::min(tasks, round_up(ceil_div(tasks, kMostBlockTasks), device.processors));
}

}  // namespace nybble::cuda
