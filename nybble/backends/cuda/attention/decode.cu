// Attention for tokens that share no keys. A block takes eight query heads of one token and one KV head, and
// deals the token's pages out among its warps. When tokens are few, several blocks share the pages, and a
// second kernel merges their partial results.
#include "nybble/backends/cuda/attention/decode_softmax.cuh"
#include "nybble/backends/cuda/attention/decode_token.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

// A warp's share of shared memory. Its result takes the place of its pages.
template <class Page, class Token>
union WarpMemory {
  static constexpr int kStages = decode_stages(Page::kBytes, Token::kDoesRope);
  std::byte pages[kStages][Page::kBytes];
  WarpResult<Page::kHead> result;
};

// It waits for the previous kernel, once it has found its pages.
template <class Page, class Token>
__device__ void attend_to_dealt_pages(const AttentionParameters& parameters, const BlockHeads& heads,
                                      int splits, WarpMemory<Page, Token>& memory) {
  constexpr int kStages = WarpMemory<Page, Token>::kStages;
  const RaggedBatch& batch = parameters.arguments.batch;
  const int position = batch.positions[heads.token];
  const KeyRange keys{parameters.op.first_visible_key(position), position + 1};
  DealtPages pages(batch.pages_of(batch.token_sequences[heads.token]), keys,
                   blockIdx.y * kAttentionWarps + warp_index(), splits * kAttentionWarps);
  Token token(parameters, heads, keys, splits);  // first, so that its loads overlap the page table's
  if (parameters.starts_early) {
    prefetch_first_pages(parameters, heads.kv_head, pages, kStages);
    if (parameters.arguments.sinks != nullptr) {
      ptx::prefetch_lines<false>(parameters.arguments.sinks + heads.first, 1);
    }
  }
  ptx::wait_for_previous_kernel();
  const auto start_copy = [&](int round, int stage) {
    if (pages.has(round)) {
      Page::copy(memory.pages[stage], parameters.head_page(pages.look_up(round), heads.kv_head),
                 parameters.layout, Token::cached(keys).slots_of(pages.page(round)));
    }
    ptx::commit_copies();
  };
  // Unrolled, these copies make a raw token's attention about 5% slower.
  const auto start_first_copies = [&] {
#pragma unroll(Token::kDoesRope ? 1 : kStages)
    for (int round = 0; round < kStages; ++round) start_copy(round, round);
  };

  // Either way, the queries are the first thing to be loaded.
  if constexpr (Token::kDoesRope) {
    token.load();
    start_first_copies();
    token.rotate();
  }
  const int head = lane_index() / 4;
  DecodeSoftmax<Page> softmax(head < heads.count ? token.query(head) : nullptr,
                              parameters.op.heads.dimension);
  if constexpr (!Token::kDoesRope) start_first_copies();
  for (int round = 0, stage = 0; pages.has(round); ++round, stage = stage + 1 < kStages ? stage + 1 : 0) {
    ptx::wait_for_copies<kStages - 1>();
    __syncwarp();
    const KeyRange slots = keys.slots_of(pages.page(round));
    if constexpr (Token::kDoesRope) token.template complete<Page>(memory.pages[stage], slots);
    softmax.attend(memory.pages[stage], slots, parameters);
    __syncwarp();  // the stage is free
    start_copy(round + kStages, stage);
  }
  softmax.store(memory.result);
}

// Writes the output, or this block's partial result if there are others.
template <int kHead, class Memory>
__device__ void store_block_result(const AttentionParameters& parameters, const Splits& splits,
                                   const BlockHeads& heads, const Memory* memory) {
  const HeadShape shape = parameters.op.heads;
  for (unsigned index = threadIdx.x * 4; index < heads.count * kHead; index += blockDim.x * 4) {
    const int head = heads.first + index / kHead;
    const int column = index % kHead;
    if (column >= shape.dimension) continue;
    const auto tally_of = [&](int warp) { return memory[warp].result.tallies[index / kHead]; };
    const auto values_of = [&](int warp) {
      return *reinterpret_cast<const float4*>(&memory[warp].result.values[index / kHead][column]);
    };
    Tally tally;
    const float4 values = merge_warps<kAttentionWarps>(tally_of, values_of, tally);
    if (splits.count == 1) {
      const uint2 gates = parameters.load_gates(heads.token, head, column);
      parameters.store_4(heads.token, head, column,
                         parameters.normalizer(parameters.sink(head), tally.anchor, tally.sum), values,
                         gates);
    } else {
      const int partial = splits.first_of(parameters, heads.token, head) + blockIdx.y;
      *reinterpret_cast<float4*>(splits.values + partial * shape.dimension + column) = values;
      if (column == 0) splits.tallies[partial] = tally;
    }
  }
}

// 0 leaves the choice to the compiler, which in the other cases would spill to fit more blocks.
template <int kHead, class Codes, class Token>
constexpr int least_blocks() {
  if (is_wide(kHead)) return 2;
  if (kCompiledCapability >= 100) return 3;
  return Token::kDoesRope && Codes::kBlock > 0 ? 2 : 0;
}

template <int kHead, class Codes, class Token>
__global__ void __launch_bounds__(kAttentionWarps * 32, (least_blocks<kHead, Codes, Token>()))
    decode_attention_kernel(const __grid_constant__ AttentionParameters parameters, const Splits splits) {
  using Page = DecodePage<kHead, Codes>;
  using Memory = WarpMemory<Page, Token>;
  static_assert(sizeof(Memory) == Memory::kStages * Page::kBytes);
  if constexpr (Token::kDoesRope && !is_built_in_full(kHead)) return;
  auto* memory = reinterpret_cast<Memory*>(dynamic_shared_memory());
  const BlockHeads heads(parameters);

  ptx::let_next_kernel_start();
  // Many splits are idle in a short context. They leave before the wait, to make room.
  const int busy = gridDim.y > 1 ? splits.busy_for_token(parameters, heads.token) : 1;
  if (blockIdx.y >= busy) return;
  attend_to_dealt_pages<Page, Token>(parameters, heads, busy, memory[warp_index()]);
  __syncthreads();
  store_block_result<kHead>(parameters, splits, heads, memory);
}

template <int kHead, class Token>
auto kernel_for(KvFormat format) {
  if (!is_quantized(format)) return decode_attention_kernel<kHead, Bf16CacheCodes, Token>;
  if (code_bits(format) == 4) return decode_attention_kernel<kHead, Fp4CacheCodes, Token>;
  return block_size(format) > 0 ? decode_attention_kernel<kHead, Mxfp8CacheCodes, Token>
                                : decode_attention_kernel<kHead, Fp8CacheCodes, Token>;
}

template <bool kDoesRope>
void launch_for(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                const LaunchContext& context) {
  const DecodeShape shape = decode_shape(op, arguments.tokens(), kDoesRope, *context.device);
  const int64_t blocks = arguments.tokens() * decode_blocks_per_token(op);
  const Splits splits(shape.splits, kAttentionWarps, /*shared_by_run=*/false, op, arguments.tokens(),
                      context);
  AttentionParameters parameters{op, arguments};
  parameters.starts_early = shape.starts_early;
  with_padded_head(op, [&]<class Head>(Head) {
    using Token =
        std::conditional_t<kDoesRope, RawToken<std::max(Head::value, kNarrowRopeHead)>, RotatedToken>;
    launch(kernel_for<Head::value, Token>(op.kv_format),
           {dim3(blocks, splits.count), kAttentionWarps * 32, shape.shared_bytes}, context, parameters,
           splits);
  });
  if (splits.count == 1) return;
  if (splits.count <= kSplitsAtOnce) return merge_by_columns(parameters, splits, context);
  if (is_wide(op.heads.dimension)) return merge_many_splits(parameters, splits, context);
  merge_few_splits(parameters, splits, context);
}

}  // namespace

void launch_decode_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                             const LaunchContext& context) {
  launch_for<false>(op, arguments, context);
}

void launch_rope_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                           const LaunchContext& context) {
  launch_for<true>(op, arguments, context);
}

}  // namespace nybble::cuda
