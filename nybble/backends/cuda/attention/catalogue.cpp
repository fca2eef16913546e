#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/attention/prompt_shape.h"
#include "nybble/backends/cuda/product/cost.h"
#include "nybble/backends/cuda/rowwise/launchers.h"

namespace nybble::cuda {
namespace {

// The planner does not know the context's length, so the kernels are compared at a typical one.
constexpr int kTypicalKeys = 1024;
// For runs of several tokens the kernels differ little in a short context, and by much in a long one.
constexpr int kTypicalRunKeys = 16384;

Assessment assess_heads(const AttentionOp& op, double microseconds, int shared_bytes,
                        const DeviceDescription& device) {
  Assessment assessment{.microseconds = microseconds,
                        .shared_memory_bytes = shared_bytes,
                        .precision = device.has(Feature::kBFloat16Mma)
                                         ? "bf16 x bf16, float32 softmax"
                                         : "bf16 x bf16 without tensor cores (slow), float32 softmax"};
  assessment.reject_unless(op.heads.dimension % 8 == 0 && op.heads.dimension <= kLargestHead,
                           "needs a head dimension that is a multiple of 8 and at most ", kLargestHead,
                           ", not ", op.heads.dimension);
  return assessment;
}

// `blocks` blocks each take `keys` keys through their warps, 64 at a time. A round of wide heads takes twice
// as long.
Assessment assess_blocks(const AttentionOp& op, int64_t blocks, int keys, double round_microseconds,
                         int shared_bytes, const DeviceDescription& device) {
  const int64_t rounds =
      ceil_div(blocks, 2 * device.processors) * ceil_div(keys, kAttentionWarps * kPageTokens);
  return assess_heads(
      op, static_cast<double>(rounds) * round_microseconds * (is_wide(op.heads.dimension) ? 2 : 1),
      shared_bytes, device);
}

Assessment unless_wide_on_turing(Assessment assessment, const AttentionOp& op,
                                 const DeviceDescription& device) {
  assessment.reject_unless(!is_wide(op.heads.dimension) || device.has(Feature::kBFloat16Mma),
                           "needs bf16 tensor cores for heads of ", op.heads.dimension);
  return assessment;
}

int typical_keys(const AttentionOp& op) {
  return static_cast<int>(within_window(op, op.longest_run == 1 ? kTypicalKeys : kTypicalRunKeys));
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

// Launches for short runs know no context.
bool may_split_keys(const AttentionOp& op) { return op.longest_run == 0 && !has_short_window(op); }

double tiles_microseconds(const AttentionOp& op, int64_t tokens, const PromptKernel& kernel,
                          const DeviceDescription& device) {
  // As one prompt after the typical context. Its launch chooses the splits again, for the real lengths.
  if (may_split_keys(op))
    return choose_prompt_splits(op, {tokens, 1, tokens, typical_keys(op)}, kernel, device).microseconds;
  const int64_t waves = ceil_div(tile_blocks(op, tokens, kernel.tile), kernel.resident_blocks);
  return static_cast<double>(waves * typical_keys(op)) * kernel.microseconds_per_key;
}

Assessment assess_tiles(const AttentionOp& op, int64_t tokens, const PromptKernel& kernel, int shared_bytes,
                        const DeviceDescription& device) {
  Assessment assessment =
      assess_heads(op, tiles_microseconds(op, tokens, kernel, device), shared_bytes, device);
  assessment.workspace_bytes = prompt_workspace_bytes(op, tokens, kernel);
  return as_tiles(assessment, op, device);
}

Assessment assess_prefill(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_tiles(op, tokens, PromptKernel::on_warps(op, device), prefill_shared_bytes(op), device);
}

Assessment assess_warpgroups(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_tiles(op, tokens, PromptKernel::on_warpgroups(op, device),
                      warpgroup_shared_bytes(padded_head(op.heads.dimension), is_quantized(op.kv_format)),
                      device);
}

bool prefers_warpgroups(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  return device.has(Feature::kWarpgroupMma) &&
         tiles_microseconds(op, tokens, PromptKernel::on_warpgroups(op, device), device) <
             tiles_microseconds(op, tokens, PromptKernel::on_warps(op, device), device);
}

// Whether the decode kernel or tiles are faster for a few tokens depends on their context, so this launches
// either.
Assessment assess_short_prompt(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment =
      (prefers_warpgroups(op, tokens, device) ? assess_warpgroups : assess_prefill)(op, tokens, device);
  // Fewer tokens than were planned for may take any of them.
  const auto may_launch = [&](std::string_view kernel, const Assessment& own) {
    add_needs(own, assessment);
    assessment.workspace_bytes = std::max(assessment.workspace_bytes, own.workspace_bytes);
    assessment.reject_unless(!device.failed_kernels.contains(kernel), "may launch ", kernel,
                             ", which failed its check");
  };
  may_launch("cuda_attention_decode", assess_decode<false>(op, tokens, device));
  may_launch("cuda_attention_prefill", assess_prefill(op, tokens, device));
  if (device.has(Feature::kWarpgroupMma))
    may_launch("cuda_attention_warpgroups", assess_warpgroups(op, tokens, device));
  assessment.reject_unless(may_split_keys(op), "takes only prompts whose keys may be split");
  assessment.reject_unless(decode_shape(op, tokens, false, device).starts_early,
                           "takes only as many tokens as run at once");
  return assessment;
}

Assessment assess_drafts(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const TileShape shape = draft_shape(op, tokens, device);
  Assessment assessment =
      assess_blocks(op, tile_blocks(op, tokens, warp_tile(op.heads.dimension)) * shape.splits,
                    ceil_div(typical_keys(op), shape.splits), 1.5, shape.shared_bytes, device);
  assessment.workspace_bytes = draft_workspace_bytes(op, device);
  assessment.reject_unless(op.longest_run > 1, "takes only runs that have drafts");
  if (op.longest_run <= 1) return without_estimate(assessment);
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
void launch_short_prompt(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                         const LaunchContext& context) {
  const DeviceDescription& device = *context.device;
  if (decodes_faster(op, PromptLengths::of(arguments), device))
    return launch_decode_attention(op, arguments, context);
  if (prefers_warpgroups(op, arguments.tokens(), device))
    return launch_warpgroup_attention(op, arguments, context);
  launch_prefill_attention(op, arguments, context);
}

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
  // Its estimate is one of the next two's, and the earlier entry wins a tie.
  add("cuda_attention_short_prompt", assess_after_rope<assess_short_prompt>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_short_prompt>));
  add("cuda_attention_prefill", assess_after_rope<assess_prefill>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_prefill_attention>));
  add("cuda_attention_warpgroups", assess_after_rope<assess_warpgroups>,
      NYBBLE_LAUNCHER(launch_after_rope<launch_warpgroup_attention>), {Feature::kWarpgroupMma});
}

}  // namespace nybble::cuda
