#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/attention/launchers.h"

namespace nybble::cuda {
namespace {

// The planner does not know the context's length, so the kernels are compared at a typical one.
constexpr int kTypicalKeys = 1024;

// `blocks` blocks each take `keys` keys through their warps, 64 at a time.
Assessment assess_blocks(const AttentionOp& op, int64_t blocks, int keys, double round_microseconds,
                         const DeviceDescription& device) {
  const int64_t rounds =
      ceil_div(blocks, 2 * device.processors) * ceil_div(keys, kAttentionWarps * kPageTokens);
  Assessment assessment{.microseconds = static_cast<double>(rounds) * round_microseconds,
                        .shared_memory_bytes = attention_shared_bytes(op.heads.dimension),
                        .precision = device.has(Feature::kBFloat16Mma)
                                         ? "bf16 x bf16, float32 softmax"
                                         : "bf16 x bf16 without tensor cores (slow), float32 softmax"};
  assessment.reject_unless(op.heads.dimension % 8 == 0 && op.heads.dimension <= kLargestHead,
                           "needs a head dimension that is a multiple of 8 and at most ", kLargestHead,
                           ", not ", op.heads.dimension);
  return assessment;
}

int typical_keys(const AttentionOp& op) {
  return op.window > 0 ? std::min(op.window, kTypicalKeys) : kTypicalKeys;
}

Assessment assess_decode(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const int splits = decode_splits(op, tokens, device);
  Assessment assessment = assess_blocks(op, tokens * decode_blocks_per_token(op) * splits,
                                        ceil_div(typical_keys(op), splits), 1, device);
  assessment.workspace_bytes = decode_workspace_bytes(op, device);
  return assessment;
}

Assessment assess_prefill(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t blocks =
      ceil_div(tokens * op.heads.group(), kAttentionWarps * kQueryRows) * op.heads.kv_heads;
  return assess_blocks(op, blocks, typical_keys(op), 1.5, device);
}

}  // namespace

void add_attention_kernels(Catalogue& catalogue) {
  catalogue.add<AttentionOp>(
      {"cuda_attention_decode", Backend::kCuda, {}, assess_decode, NYBBLE_LAUNCHER(launch_decode_attention)});
  catalogue.add<AttentionOp>({"cuda_attention_prefill",
                              Backend::kCuda,
                              {},
                              assess_prefill,
                              NYBBLE_LAUNCHER(launch_prefill_attention)});
}

}  // namespace nybble::cuda
