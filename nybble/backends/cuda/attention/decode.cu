// Attention for few tokens. The 16 rows of a product are query heads that share a KV head, and a token's
// pages are dealt out among the warps of several blocks. A second kernel merges the blocks' partial results.
#include "nybble/backends/cuda/attention/online_softmax.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

// Attention over some of a head's keys, before normalising.
struct Tally {
  float largest;
  float sum;
};

struct Partials {
  int splits;
  Tally* tallies;  // [tokens, query_heads, splits]
  float* values;   // [tokens, query_heads, splits, dimension]
};

// The warps' results in shared memory. Rows are padded so that a warp's stores spread over the banks.
template <int kHead>
struct WarpResults {
  float values[kAttentionWarps][kQueryRows][kHead + 8];
  Tally tallies[kAttentionWarps][kQueryRows];

  __device__ void store(const OnlineSoftmax<kHead>& softmax, int warp, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * 8 + lane_index() / 4;
      const Tally tally{softmax.largest[half], softmax.sum(half)};
      if (row >= rows) continue;
      if (lane_index() % 4 == 0) tallies[warp][row] = tally;
#pragma unroll
      for (int group = 0; group < kHead / 8; ++group) {
        *reinterpret_cast<float2*>(&values[warp][row][group * 8 + lane_index() % 4 * 2]) = {
            softmax.values[group][2 * half], softmax.values[group][2 * half + 1]};
      }
    }
  }

  // Four columns of one row, over all warps.
  __device__ float4 merge(int row, int column, Tally& total) const {
    total = {kNoScore, 0};
#pragma unroll
    for (const auto& warp : tallies) total.largest = fmaxf(total.largest, warp[row].largest);
    float4 merged{};
#pragma unroll
    for (int warp = 0; warp < kAttentionWarps; ++warp) {
      const float factor = exp2f(tallies[warp][row].largest - total.largest);
      total.sum += factor * tallies[warp][row].sum;
      add_scaled(merged, factor, *reinterpret_cast<const float4*>(&values[warp][row][column]));
    }
    return merged;
  }
};

// Which token and query heads a block works for.
struct BlockRows {
  int token;
  int kv_head;
  int first_head;
  int count;

  __device__ explicit BlockRows(HeadShape heads) : token(blockIdx.x), kv_head(blockIdx.y % heads.kv_heads) {
    const int skipped = blockIdx.y / heads.kv_heads * kQueryRows;
    first_head = kv_head * heads.group() + skipped;
    count = min(kQueryRows, heads.group() - skipped);
  }
};

template <int kHead>
__device__ void attend_to_own_pages(const AttentionParameters& parameters, const BlockRows& rows,
                                    OnlineSoftmax<kHead>& softmax) {
  using Page = SharedPage<kHead>;
  const int sequence = parameters.arguments.batch.token_sequences[rows.token];
  const int position = parameters.arguments.batch.positions[rows.token];
  const KeyRange keys{parameters.op.first_visible_key(position), position + 1};
  const int page_step = gridDim.z * kAttentionWarps;
  const int warp = warp_index();
  const auto stage_address = [&](int stage) {
    return ptx::shared_address(dynamic_shared_memory()) + (warp * kAttentionStages + stage) * Page::kBytes;
  };
  const auto copy_page = [&](int page, int stage) {
    if (page * kPageTokens < keys.end) {
      Page::copy(stage_address(stage), parameters, sequence, rows.kv_head, page, keys);
    }
    ptx::commit_copies();
  };

  int page = keys.first / kPageTokens + blockIdx.z * kAttentionWarps + warp;
#pragma unroll
  for (int stage = 0; stage < kAttentionStages; ++stage) copy_page(page + stage * page_step, stage);
  for (int stage = 0; page * kPageTokens < keys.end;
       page += page_step, stage = (stage + 1) % kAttentionStages) {
    ptx::wait_for_copies<kAttentionStages - 1>();
    __syncwarp();
    softmax.template attend<1>(stage_address(stage), page * kPageTokens, {keys, keys});
    __syncwarp();
    copy_page(page + kAttentionStages * page_step, stage);
  }
}

template <int kHead>
__global__ void __launch_bounds__(kAttentionWarps * 32)
    decode_attention_kernel(const __grid_constant__ AttentionParameters parameters, const Partials partials) {
  const HeadShape heads = parameters.op.heads;
  const BlockRows rows(heads);
  const auto query = [&](int row) {
    return row < rows.count ? parameters.query(rows.token, rows.first_head + row) : nullptr;
  };

  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  OnlineSoftmax<kHead> softmax({query(lane_index() / 4), query(lane_index() / 4 + 8)}, parameters.op);
  attend_to_own_pages(parameters, rows, softmax);

  static_assert(sizeof(WarpResults<kHead>) <= attention_shared_bytes(kHead));
  auto& results = *reinterpret_cast<WarpResults<kHead>*>(dynamic_shared_memory());
  __syncthreads();  // the results take the place of the pages
  results.store(softmax, warp_index(), rows.count);
  __syncthreads();

  for (int index = threadIdx.x * 4; index < rows.count * kHead; index += blockDim.x * 4) {
    const int head = rows.first_head + index / kHead;
    const int column = index % kHead;
    if (column >= heads.dimension) continue;
    Tally tally;
    const float4 values = results.merge(index / kHead, column, tally);
    if (partials.splits == 1) {
      float4 normalized{};
      add_scaled(normalized, parameters.normalizer(head, tally.largest, tally.sum), values);
      store_4_bf16(parameters.output(rows.token, head) + column, normalized);
    } else {
      const int partial = (rows.token * heads.query_heads + head) * partials.splits + blockIdx.z;
      *reinterpret_cast<float4*>(partials.values + partial * heads.dimension + column) = values;
      if (column == 0) partials.tallies[partial] = tally;
    }
  }
}

// One block for each head of each token, with a thread for each column.
__global__ void __launch_bounds__(kLargestHead)
    merge_splits_kernel(const __grid_constant__ AttentionParameters parameters, const Partials partials) {
  static_assert(kMostSplits == 32, "a lane holds each split's tally");
  const HeadShape heads = parameters.op.heads;
  const int head = blockIdx.x;
  const int token = blockIdx.y;
  const int first_partial = (token * heads.query_heads + head) * partials.splits;
  const int column = min(threadIdx.x, heads.dimension - 1);

  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Tally tally =
      lane_index() < partials.splits ? partials.tallies[first_partial + lane_index()] : Tally{kNoScore, 0};
  float values[kMostSplits];  // loaded all at once, to pay the latency once
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    values[split] =
        split < partials.splits ? partials.values[(first_partial + split) * heads.dimension + column] : 0;
  }
  const float largest = warp_max(tally.largest);
  const float factor = exp2f(tally.largest - largest);
  const float normalizer = parameters.normalizer(head, largest, warp_sum(factor * tally.sum));
  float merged = 0;
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split)
    merged += __shfl_sync(kAllLanes, factor, split) * values[split];
  if (threadIdx.x < heads.dimension)
    parameters.output(token, head)[column] = __float2bfloat16(merged * normalizer);
}

}  // namespace

void launch_decode_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                             const LaunchContext& context) {
  const int splits = decode_splits(op, arguments.tokens(), *context.device);
  Partials partials{splits, nullptr, reinterpret_cast<float*>(context.workspace)};
  if (splits > 1) {
    partials.tallies =
        reinterpret_cast<Tally*>(partials.values + arguments.tokens() * splits * op.heads.query_width());
  }
  const AttentionParameters parameters{op, arguments};
  launch(padded_head(op.heads.dimension) == 64 ? decode_attention_kernel<64> : decode_attention_kernel<128>,
         {dim3(arguments.tokens(), decode_blocks_per_token(op), splits), kAttentionWarps * 32,
          attention_shared_bytes(op.heads.dimension)},
         context, parameters, partials);
  if (splits == 1) return;
  launch(merge_splits_kernel,
         {dim3(op.heads.query_heads, arguments.tokens()), padded_head(op.heads.dimension)}, context,
         parameters, partials);
}

}  // namespace nybble::cuda
