// Attention for runs of a token and its draft. As for a prompt, a block loads each page once for all of a
// run's rows. As in decoding, runs are too few to fill the GPU, so blocks share the keys and a second kernel
// merges. A prompt whose keys are split runs here too, if it runs on mma.sync.
#include "nybble/backends/cuda/attention/splits.cuh"
#include "nybble/backends/cuda/attention/warp_products.cuh"

namespace nybble::cuda {
namespace {

constexpr int kEarlyRounds = 2;  // fetched while the memory is idle, during the projection and the rope

template <int kHead, bool kQuantized>
__global__ void __launch_bounds__(kAttentionWarps * 32,
                                  draft_blocks_per_processor(kHead, kCompiledCapability))
    draft_attention_kernel(const __grid_constant__ AttentionParameters parameters, const int end_tile,
                           const Splits splits) {
  using Products = WarpProducts<kHead>;
  if constexpr (!is_built_in_full(kHead)) return;
  const int kv_heads = parameters.op.heads.kv_heads;
  const int kv_head = blockIdx.x % kv_heads;

  // Idle blocks leave before the wait, so that they keep no busy one from starting.
  ptx::let_next_kernel_start();
  const Tile tile = find_tile<Products::kRows>(parameters, end_tile - 1 - blockIdx.x / kv_heads);
  if (tile.first_row >= tile.rows) return;
  const int first_position = parameters.arguments.batch.positions[tile.run_start];
  const int busy = splits.busy(parameters.op, first_position);
  if (blockIdx.y >= busy) return;
  const KeyRange keys = keys_of<Products::kRows>(parameters, tile, first_position);
  DealtPages pages = pages_to_load<Products>(parameters, tile, keys, blockIdx.y, busy);
  if (splits.count > 1 && warp_index() < Products::kRoundPages) {
    prefetch_first_pages(parameters, kv_head, pages, kEarlyRounds);
  }
  const LaneRows lane = find_rows(parameters, tile, first_position, kv_head);
  ptx::wait_for_previous_kernel();

  PrefillSoftmax<Products> softmax(lane.queries, parameters);
  const bool only_loads = tile.first_row + warp_index() * kPrefillRows >= tile.rows;
  attend_in_rounds<kQuantized>(parameters, pages, kv_head, keys, lane, softmax, only_loads);
  if (splits.count == 1) return store_rows(parameters, lane, softmax);
  store_split(parameters, splits, lane, softmax);
}

}  // namespace

void launch_split_tiles(const AttentionOp& op, const AttentionOp::Arguments& arguments, const Splits& splits,
                        const LaunchContext& context) {
  const TileShape shape{splits.count, prefill_shared_bytes(op)};
  with_padded_head(op, [&]<class Head>(Head) {
    constexpr int kHead = Head::value;
    launch_tiles<WarpProducts<kHead>::kRows>(is_quantized(op.kv_format)
                                                 ? draft_attention_kernel<kHead, true>
                                                 : draft_attention_kernel<kHead, false>,
                                             op, arguments, context, kAttentionWarps, shape, splits);
  });
}

void launch_draft_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                            const LaunchContext& context) {
  const Splits splits(draft_shape(op, arguments.tokens(), *context.device).splits,
                      warp_tile(op.heads.dimension).round_pages, /*shared_by_run=*/true, op,
                      arguments.tokens(), context);
  launch_split_tiles(op, arguments, splits, context);
  if (splits.count > 1) merge_many_splits({op, arguments}, splits, context);
}

}  // namespace nybble::cuda
