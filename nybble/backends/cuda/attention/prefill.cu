// Attention for runs of many tokens. A block takes 64 rows of one sequence and one KV head, where the query
// heads that share the KV head are neighbouring rows, so each page is loaded once for all of them.
#include "nybble/backends/cuda/attention/online_softmax.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

constexpr int kBlockRows = kAttentionWarps * kQueryRows;

// The two rows that a lane works on.
struct LaneRows {
  const Bf16* queries[2];
  Bf16* outputs[2];  // null past the end of the run
  KeyRange visible[2];
  int heads[2];
};

__device__ LaneRows find_rows(const AttentionParameters& parameters, int first_row, int rows, int run_start,
                              int first_position, int kv_head) {
  const int group = parameters.op.heads.group();
  LaneRows lane;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int wanted = first_row + warp_index() * kQueryRows + half * 8 + lane_index() / 4;
    const int row = min(wanted, rows - 1);
    const int position = first_position + row / group;
    lane.heads[half] = kv_head * group + row % group;
    lane.queries[half] = parameters.query(run_start + row / group, lane.heads[half]);
    lane.outputs[half] =
        wanted < rows ? parameters.output(run_start + row / group, lane.heads[half]) : nullptr;
    lane.visible[half] = {parameters.op.first_visible_key(position), position + 1};
  }
  return lane;
}

template <int kHead>
__device__ void store_rows(const AttentionParameters& parameters, const LaneRows& lane,
                           const OnlineSoftmax<kHead>& softmax) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float normalizer =
        parameters.normalizer(lane.heads[half], softmax.largest[half], softmax.sum(half));
#pragma unroll
    for (int group = 0; group < kHead / 8; ++group) {
      if (lane.outputs[half] == nullptr || group * 8 >= parameters.op.heads.dimension) continue;
      *reinterpret_cast<uint32_t*>(lane.outputs[half] + group * 8 + lane_index() % 4 * 2) = pack_bf16(
          softmax.values[group][2 * half] * normalizer, softmax.values[group][2 * half + 1] * normalizer);
    }
  }
}

template <int kHead>
__global__ void __launch_bounds__(kAttentionWarps * 32)
    prefill_attention_kernel(const __grid_constant__ AttentionParameters parameters) {
  using Page = SharedPage<kHead>;
  const AttentionOp& op = parameters.op;
  const RaggedBatch& batch = parameters.arguments.batch;
  const int kv_head = blockIdx.y;
  const int sequence = blockIdx.x % batch.sequences;
  // Later rows see more keys, so they start first.
  const int first_row = (gridDim.x - 1 - blockIdx.x) / batch.sequences * kBlockRows;

  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int run_start = batch.run_starts[sequence];
  const int rows = (batch.run_starts[sequence + 1] - run_start) * op.heads.group();
  if (first_row >= rows) return;
  const int first_position = batch.positions[run_start];
  const KeyRange keys{op.first_visible_key(first_position + first_row / op.heads.group()),
                      first_position + (min(first_row + kBlockRows, rows) - 1) / op.heads.group() + 1};

  const auto stage_address = [](int stage) {
    return ptx::shared_address(dynamic_shared_memory()) + stage * kAttentionWarps * Page::kBytes;
  };
  const int warp = warp_index();
  const auto copy_pages = [&](int first_page, int stage) {
    if (first_page * kPageTokens >= keys.end) return;
    Page::copy(stage_address(stage) + warp * Page::kBytes, parameters, sequence, kv_head, first_page + warp,
               keys);
  };

  int page = keys.first / kPageTokens;
  copy_pages(page, 0);
  ptx::commit_copies();
  const LaneRows lane = find_rows(parameters, first_row, rows, run_start, first_position, kv_head);
  OnlineSoftmax<kHead> softmax(lane.queries, op);
  static_assert(kAttentionStages == 2);
  for (int stage = 0; page * kPageTokens < keys.end; page += kAttentionWarps, stage ^= 1) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // this stage has arrived, and every warp has left the other
    copy_pages(page + kAttentionWarps, stage ^ 1);
    ptx::commit_copies();
    softmax.template attend<kAttentionWarps>(stage_address(stage), page * kPageTokens, lane.visible);
  }
  store_rows(parameters, lane, softmax);
}

}  // namespace

void launch_prefill_attention(const AttentionOp& op, const AttentionOp::Arguments& arguments,
                              const LaunchContext& context) {
  const int row_blocks = ceil_div(arguments.batch.longest_run * op.heads.group(), kBlockRows);
  const dim3 blocks(row_blocks * arguments.batch.sequences, op.heads.kv_heads);
  launch(padded_head(op.heads.dimension) == 64 ? prefill_attention_kernel<64> : prefill_attention_kernel<128>,
         {blocks, kAttentionWarps * 32, attention_shared_bytes(op.heads.dimension)}, context,
         AttentionParameters{op, arguments});
}

}  // namespace nybble::cuda
