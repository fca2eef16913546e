// Per-head norm, rotation and the KV write in one pass: one warp for each head of each token. With many
// tokens, instructions are the limit, so a warp takes kQueries query heads, which share their angles.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/architecture.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/rope_head.cuh"

namespace nybble::cuda {
namespace {

// A warp has few loads in flight, so Hopper needs as many warps as it can hold. 0 leaves the choice to the
// compiler.
template <int kWidth>
constexpr int kLeastBlocks = kCompiledCapability != 90   ? 0
                             : kWidth == kNarrowRopeHead ? 16
                                                         : 8;

template <int kWidth, int kQueries>
__global__ void __launch_bounds__(kRopeWarps * 32,
                                  kQueries == 1 ? kLeastBlocks<kWidth> : kLeastBlocks<kWidth> * 5 / 8)
    rope_kernel(const __grid_constant__ RopeOp op, const __grid_constant__ RopeOp::Arguments arguments,
                const KvLayout layout) {
  const HeadShape heads = op.heads;
  const RaggedBatch& batch = arguments.batch;
  const KvCacheView& cache = arguments.cache;
  const int token = blockIdx.x;
  const int warp = blockIdx.y * kRopeWarps + warp_index();
  const int head_index = warp + min(warp, heads.query_heads / kQueries) * (kQueries - 1);
  const bool is_query = head_index < heads.query_heads;
  const bool is_value = head_index >= heads.query_heads + heads.kv_heads;

  ptx::let_next_kernel_start();
  if (head_index >= heads.query_heads + 2 * heads.kv_heads) return;
  if (is_query) {
    RopeHead<kWidth, kQueries> queries(op, arguments, token, head_index);
    ptx::wait_for_previous_kernel();
    queries.load();
    queries.rotate();
    return queries.store_in_place();
  }
  RopeHead<kWidth> head(op, arguments, token, head_index);
  const KvRow row =
      batch.cache_row(layout, is_value ? cache.values : cache.keys, batch.token_sequences[token],
                      batch.positions[token], (head_index - heads.query_heads) % heads.kv_heads);
  ptx::wait_for_previous_kernel();
  head.load();
  head.rotate();
  head.store_cached(row, is_value ? cache.scales.values : cache.scales.keys,
                    reinterpret_cast<float*>(dynamic_shared_memory()) + warp_index() * kWidth);
}

}  // namespace

void launch_rope(const RopeOp& op, const RopeOp::Arguments& arguments, const LaunchContext& context) {
  constexpr int kManyTokens = 64;
  const bool shares = arguments.tokens() >= kManyTokens && op.heads.query_heads % 4 == 0;
  const int warps = op.heads.query_heads / (shares ? 4 : 1) + 2 * op.heads.kv_heads;
  const dim3 blocks(arguments.tokens(), ceil_div(warps, kRopeWarps));
  const auto narrow = shares ? rope_kernel<kNarrowRopeHead, 4> : rope_kernel<kNarrowRopeHead, 1>;
  const auto wide = shares ? rope_kernel<kWidestRopeHead, 4> : rope_kernel<kWidestRopeHead, 1>;
  launch(rope_width(op) == kNarrowRopeHead ? narrow : wide, {blocks, kRopeWarps * 32, rope_shared_bytes(op)},
         context, op, arguments, KvLayout(op.kv_format, op.heads));
}

}  // namespace nybble::cuda
