#include "nybble/backends/cuda/catalogue.h"

#include <cmath>

#include "nybble/backends/cuda/attention/launchers.h"
#include "nybble/backends/cuda/rowwise/launchers.h"

namespace nybble::cuda {
namespace {

// The planner does not know the context's length, so the kernels are compared at a typical one.
constexpr int kTypicalKeys = 1024;
// With drafts the kernels differ little in a short context, and by much in a long one.
constexpr int kTypicalDraftKeys = 16384;

// `blocks` blocks each take `keys` keys through their warps, 64 at a time. A round of wide heads takes twice
// as long.
Assessment assess_blocks(const AttentionOp& op, int64_t blocks, int keys, double round_microseconds,
                         int shared_bytes, const DeviceDescription& device) {
  const int64_t rounds =
      ceil_div(blocks, 2 * device.processors) * ceil_div(keys, kAttentionWarps * kPageTokens);
  Assessment assessment{.microseconds = static_cast<double>(rounds) * round_microseconds *
                                        (is_wide(op.heads.dimension) ? 2 : 1),
                        .shared_memory_bytes = shared_bytes,
                        .precision = device.has(Feature::kBFloat16Mma)
                                         ? "bf16 x bf16, float32 softmax"
                                         : "bf16 x bf16 without tensor cores (slow), float32 softmax"};
  assessment.reject_unless(op.heads.dimension % 8 == 0 && op.heads.dimension <= kLargestHead,
                           "needs a head dimension that is a multiple of 8 and at most ", kLargestHead,
                           ", not ", op.heads.dimension);
  return assessment;
}

Assessment unless_wide_on_turing(Assessment assessment, const AttentionOp& op,
                                 const DeviceDescription& device) {
  assessment.reject_unless(!is_wide(op.heads.dimension) || device.has(Feature::kBFloat16Mma),
                           "needs bf16 tensor cores for heads of ", op.heads.dimension);
  return assessment;
}

int typical_keys(const AttentionOp& op) {
  const int keys = op.longest_run > 1 ? kTypicalDraftKeys : kTypicalKeys;
  return op.window > 0 ? std::min(op.window, keys) : keys;
}

template <bool kDoesRope>
Assessment assess_decode(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const DecodeShape shape = decode_shape(op, tokens, kDoesRope, device);
  Assessment assessment =
      assess_blocks(op, tokens * decode_blocks_per_token(op) * shape.splits,
                    ceil_div(typical_keys(op), shape.splits), 1, shape.shared_bytes, device);
  assessment.workspace_bytes = decode_workspace_bytes(op, device);
  const int chunk = 128 / code_bits(op.kv_format);  // it moves a row's codes 16 bytes at a time
  assessment.reject_unless(!is_quantized(op.kv_format) || op.heads.dimension % chunk == 0,
                           "needs a head dimension that is a multiple of ", chunk, " for a ",
                           name_of(op.kv_format), " cache, not ", op.heads.dimension);
  return assessment;
}

// Tiles find the largest score before they scale it.
Assessment as_tiles(Assessment assessment, const AttentionOp& op, const DeviceDescription& device) {
  assessment.reject_unless(op.scale > 0, "needs a positive scale, not ", op.scale);
  return unless_wide_on_turing(assessment, op, device);
}

// A prompt's tiles differ in length and the longest start first, so past one wave they fill the GPU evenly.
Assessment assess_tiles(const AttentionOp& op, int64_t blocks, double round_microseconds, int shared_bytes,
                        const DeviceDescription& device) {
  double waves = static_cast<double>(blocks) / (2 * device.processors);
  if (waves < 1 || op.longest_run > 0) waves = std::ceil(waves);
  return as_tiles(assess_blocks(op, 1, typical_keys(op), waves * round_microseconds, shared_bytes, device),
                  op, device);
}

Assessment assess_prefill(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_tiles(op, tile_blocks(op, tokens, warp_tile(op.heads.dimension)), 1.5,
                      prefill_shared_bytes(op), device);
}

// A block of warpgroups has a multiprocessor to itself, so it counts as two. Its round takes a little less
// than theirs for half as many rows again or, with wide heads, half as long for the same rows.
Assessment assess_warpgroups(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const int head = padded_head(op.heads.dimension);
  return assess_tiles(op, 2 * tile_blocks(op, tokens, warpgroup_tile(head)), is_wide(head) ? 0.85 : 1.3,
                      warpgroup_shared_bytes(head, is_quantized(op.kv_format)), device);
}

Assessment assess_drafts(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const TileShape shape = draft_shape(op, tokens, device);
  Assessment assessment =
      assess_blocks(op, tile_blocks(op, tokens, warp_tile(op.heads.dimension)) * shape.splits,
                    ceil_div(typical_keys(op), shape.splits), 1.5, shape.shared_bytes, device);
  assessment.workspace_bytes = draft_workspace_bytes(op, device);
  assessment.reject_unless(op.longest_run > 1, "takes only runs that have drafts");
  return as_tiles(assessment, op, device);
}

Assessment assess_rope_decode(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_decode<true>(op, tokens, device);
  assessment.shared_memory_bytes += rope_attention_shared_bytes(op.heads.dimension);
  // A later token of the step could need a key that another block has yet to write.
  assessment.reject_unless(op.rope && (tokens == 1 || op.longest_run == 1),
                           "takes only runs of one token that follow a rope");
  // Each later wave of blocks would wait for its own rope.
  assessment.reject_unless(tokens == 1 || decode_shape(op, tokens, true, device).starts_early,
                           "takes only as many tokens as run at once");
  assessment.reject_unless(!op.rope || op.rope->unrotated == 0 || is_wide(op.heads.dimension),
                           "rotates part of a head only if that is wider than ", kNarrowRopeHead);
  return unless_wide_on_turing(assessment, op, device);
}

// The other kernels launch the rope, and then their attention.
template <auto kAssess>
Assessment assess_after_rope(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = kAssess(op, tokens, device);
  if (op.rope) add_earlier_launch(assess_rope(*op.rope, tokens, device), assessment);
  return assessment;
}

#ifdef NYBBLE_HAS_CUDA
template <auto kLaunch>
void launch_after_rope(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                       const LaunchContext& context) {
  if (op.rope) launch_rope(*op.rope, arguments.rope, context);
  kLaunch(op, arguments, context);
}
#endif

}  // namespace

void add_attention_kernels(Catalogue& catalogue) {
  const auto add = [&](std::string_view name, auto assess, decltype(Kernel<AttentionOp>::launch) launch,
                       const std::vector<Feature>& features = {}) {
    catalogue.add<AttentionOp>({name, Backend::kCuda, features, assess, launch});
  };
  add("cuda_attention_decode", assess_after_rope<assess_decode<false>>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_decode_attention>));
  add("cuda_attention_rope_decode", assess_rope_decode, NYBBLE_LAUNCHER(launch_rope_attention));
  add("cuda_attention_drafts", assess_after_rope<assess_drafts>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_draft_attention>));
  add("cuda_attention_prefill", assess_after_rope<assess_prefill>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_prefill_attention>));
  add("cuda_attention_warpgroups", assess_after_rope<assess_warpgroups>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_warpgroup_attention>), {Feature::kWarpgroupMma});
}

}  // namespace nybble::cuda
