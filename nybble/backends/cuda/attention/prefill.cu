// Prefill attention on mma.sync.
#include "nybble/backends/cuda/attention/prompt_shape.h"
#include "nybble/backends/cuda/attention/warp_products.cuh"

namespace nybble::cuda {
namespace {

// Turing would spill to fit a third block. 0 leaves the choice to the compiler.
constexpr int kLeastBlocks = kCompiledCapability >= 80 ? 0 : 1;

template <int kHead, bool kQuantized>
__global__ void __launch_bounds__(kAttentionWarps * 32, kLeastBlocks)
    prefill_attention_kernel(const __grid_constant__ AttentionParameters parameters, const int end_tile) {
  if constexpr (is_built_in_full(kHead))
    attend_to_tile<kQuantized, WarpProducts<kHead>>(parameters, end_tile);
}

}  // namespace

void launch_prefill_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                              const LaunchContext& context) {
  const PromptKernel kernel = PromptKernel::on_warps(op, *context.device);
  const Splits splits(choose_prompt_splits(op, PromptLengths::of(arguments), kernel, *context.device).count,
                      kernel.tile.round_pages, /*shared_by_run=*/true, op, arguments.tokens(), context);
  if (splits.count > 1) {
    launch_split_tiles(op, arguments, splits, context);
    return merge_by_columns({op, arguments}, splits, context);
  }
  with_padded_head(op, [&]<class Head>(Head) {
    constexpr int kHead = Head::value;
    launch_tiles<WarpProducts<kHead>::kRows>(
        is_quantized(op.kv_format) ? prefill_attention_kernel<kHead, true>
                                   : prefill_attention_kernel<kHead, false>,
        op, arguments, context, kAttentionWarps, {1, prefill_shared_bytes(op)});
  });
}

}  // namespace nybble::cuda
