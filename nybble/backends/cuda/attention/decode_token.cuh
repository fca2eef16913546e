// Where a block of the decode kernel finds its token's queries, key and value: in memory, where RoPE has left
// them, or by doing RoPE's work itself. The kernel calls each class's members in the order that they stand
// in.
#pragma once

#include "nybble/backends/cuda/attention/parameters.cuh"
#include "nybble/backends/cuda/rowwise/rope_head.cuh"

namespace nybble::cuda {

// Which token and query heads a block works for. Neighbouring blocks read neighbouring parts of each page.
struct BlockHeads {
  int token;
  int kv_head;
  int first;
  int count;

  __device__ explicit BlockHeads(const AttentionParameters& parameters) {
    const unsigned kv_heads = parameters.op.heads.kv_heads;
    const unsigned slices = ceil_div(parameters.group, kDecodeHeads);
    const int skipped = blockIdx.x / kv_heads % slices * kDecodeHeads;
    token = parameters.arguments.first_token() + blockIdx.x / kv_heads / slices;
    kv_head = blockIdx.x % kv_heads;
    first = kv_head * parameters.group + skipped;
    count = min(kDecodeHeads, parameters.group - skipped);
  }
};

class RotatedToken {
 public:
  static constexpr bool kDoesRope = false;

  __device__ RotatedToken(const AttentionParameters& parameters, const BlockHeads& heads, KeyRange /*keys*/,
                          int /*splits*/)
      : first_query_(parameters.query(heads.token, heads.first)), stride_(parameters.query_stride) {}

  __device__ static KeyRange cached(KeyRange keys) { return keys; }
  __device__ const Bf16* query(int head) const { return first_query_ + head * stride_; }

 private:
  const Bf16* first_query_;
  int stride_;
};

// Each block rotates its own queries. The block that is dealt the last page also makes the new key and value,
// and hands them over in shared memory, so that nothing waits for them to pass through the cache.
template <int kWidth>
class RawToken {
 public:
  static constexpr bool kDoesRope = true;

  // It may run before the previous kernel has finished.
  __device__ RawToken(const AttentionParameters& parameters, const BlockHeads& heads, KeyRange keys,
                      int splits)
      : parameters_(parameters),
        // With an odd count, the last warp's second head is whatever follows in the row, and is not used.
        queries_(parameters.rope, parameters.arguments.rope, heads.token,
                 heads.first + min(2 * warp_index(), heads.count - 1)),
        key_or_value_(
            parameters.rope, parameters.arguments.rope, heads.token,
            parameters.op.heads.query_heads + side() * parameters.op.heads.kv_heads + heads.kv_head) {
    static_assert(kDecodeHeads == 2 * kAttentionWarps);
    const AttentionOp::Arguments& arguments = parameters.arguments;
    const unsigned last_page = (keys.end - 1) / kPageTokens - keys.first / kPageTokens;
    makes_row_ = last_page / kAttentionWarps % splits == blockIdx.y;
    cache_row_ = arguments.batch.cache_row(
        parameters.layout, side() == 0 ? arguments.cache.keys : arguments.cache.values,
        arguments.batch.token_sequences[heads.token], keys.end - 1, heads.kv_head);
  }

  __device__ static KeyRange cached(KeyRange keys) { return {keys.first, keys.end - 1}; }

  __device__ void load() {
    queries_.load();
    key_or_value_.load();
  }

  // Two warps write the new rows for this block, and two for the cache. If a KV head has several blocks of
  // queries, they all write the same bytes there.
  __device__ void rotate() {
    queries_.rotate();
#pragma unroll
    for (int index = 0; index < 2; ++index) queries_.store(shared().queries[2 * warp_index() + index], index);
    if (makes_row_) {
      const KvScales scales = parameters_.arguments.cache.scales;
      key_or_value_.rotate();
      key_or_value_.store_cached(warp_index() < 2 ? shared_row(side()) : cache_row_,
                                 side() == 0 ? scales.keys : scales.values, shared().scratch[warp_index()]);
    }
    __syncthreads();
  }

  __device__ const Bf16* query(int head) const { return shared().queries[head]; }

  // `slots` are the visible ones of a page that has arrived.
  template <class Page>
  __device__ void complete(std::byte* page, KeyRange slots) const {
    if (slots.end > kPageTokens) return;
    Page::insert(page, 0, slots.end - 1, shared_row(0), parameters_.layout);
    Page::insert(page, 1, slots.end - 1, shared_row(1), parameters_.layout);
    __syncwarp();
  }

 private:
  struct alignas(16) Shared {
    Bf16 queries[kDecodeHeads][kWidth + 8];  // padded, to spread the heads over the banks
    uint8_t codes[2][kWidth * sizeof(Bf16)];
    float scratch[kAttentionWarps][kWidth];
    uint8_t scales[2][kWidth / 16];
  };
  static_assert(sizeof(Shared) <= rope_attention_shared_bytes(kWidth));

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }
  __device__ static KvRow shared_row(int side) { return {shared().codes[side], shared().scales[side]}; }
  __device__ static int side() { return warp_index() % 2; }  // 0 for the key, 1 for the value

  const AttentionParameters& parameters_;
  RopeHead<kWidth, 2> queries_;
  RopeHead<kWidth> key_or_value_;
  KvRow cache_row_;
  bool makes_row_;
};

}  // namespace nybble::cuda
