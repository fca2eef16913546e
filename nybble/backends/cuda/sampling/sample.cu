// Sampling in two launches. Many blocks each summarise a chunk of a row; one block then finishes the row, and
// reads its logits again only if top-k or top-p asks for it.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/sampling/cutoff.cuh"

namespace nybble::cuda {
namespace {

constexpr int kChunkThreads = 256;

// The greatest entry wins the draw, and among equal scores the lowest id.
__device__ uint64_t draw_entry(const SamplingRow& settings, int token, float logit) {
  const float score = settings.greedy() ? logit : fmaf(settings.temperature, settings.noise(token), logit);
  return uint64_t{ordered_key(score)} << 32 | ~static_cast<uint32_t>(token);
}

__device__ ChunkSummary merge(ChunkSummary one, ChunkSummary other) {
  return {max(one.winner, other.winner), max(one.largest, other.largest)};
}

__device__ ChunkSummary merge_warp(ChunkSummary own) {
  const auto own_score = static_cast<uint32_t>(own.winner >> 32);
  const uint32_t score = integer_max(own_score);
  const uint32_t id = integer_max(own_score == score ? static_cast<uint32_t>(own.winner) : 0);
  return {uint64_t{score} << 32 | id, integer_max(own.largest)};
}

// Every thread gets the result.
__device__ ChunkSummary merge_block(ChunkSummary own) {
  __shared__ ChunkSummary warps[32];
  own = merge_warp(own);
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  return merge_warp(lane_index() < blockDim.x / 32 ? warps[lane_index()] : ChunkSummary{});
}

__device__ const float* row_logits(const SampleOp::Arguments& arguments) {
  return static_cast<const float*>(arguments.logits.data) + blockIdx.x * arguments.logits.row_stride;
}

__global__ void __launch_bounds__(kChunkThreads)
    summarize_chunk_kernel(const SampleOp::Arguments arguments, ChunkSummary* summaries) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const SamplingRow settings = arguments.rows[blockIdx.x];
  const int first = blockIdx.y * kLogitsPerChunk + threadIdx.x;
  float logits[kLogitsPerChunk / kChunkThreads];
#pragma unroll
  for (int index = 0; index < kLogitsPerChunk / kChunkThreads; ++index) {
    const int token = first + index * kChunkThreads;
    logits[index] = token < arguments.logits.columns ? row_logits(arguments)[token] : -INFINITY;
  }
  ChunkSummary summary{};
#pragma unroll
  for (int index = 0; index < kLogitsPerChunk / kChunkThreads; ++index) {
    const float logit = logits[index];
    summary = merge(summary, {draw_entry(settings, first + index * kChunkThreads, logit),
                              ordered_key(isnan(logit) ? INFINITY : logit)});
  }
  summary = merge_block(summary);
  if (threadIdx.x == 0) summaries[blockIdx.x * gridDim.y + blockIdx.y] = summary;
}

__global__ void __launch_bounds__(kCutoffThreads)
    finish_row_kernel(const SampleOp::Arguments arguments, const ChunkSummary* summaries, int chunks) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const SamplingRow settings = arguments.rows[blockIdx.x];
  ChunkSummary row{};
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kCutoffThreads) {
    row = merge(row, summaries[blockIdx.x * chunks + chunk]);
  }
  row = merge_block(row);
  const float largest = from_ordered_key(row.largest);

  if (settings.filtered() && isfinite(largest)) {
    const RowDepths depths(row_logits(arguments), static_cast<int>(arguments.logits.columns), largest,
                           settings.temperature);
    ChunkSummary kept{};
    depths.for_each(filter_cutoff(depths, settings), [&](int token, float logit, uint32_t) {
      kept.winner = max(kept.winner, draw_entry(settings, token, logit));
    });
    row = merge_block(kept);
  }
  if (threadIdx.x == 0) {
    arguments.token_ids[blockIdx.x] = isfinite(largest) ? static_cast<int32_t>(~row.winner) : kNoToken;
  }
}

}  // namespace

void launch_sample(const SampleOp& op, const SampleOp::Arguments& arguments, const LaunchContext& context) {
  auto* summaries = reinterpret_cast<ChunkSummary*>(context.workspace);
  const auto chunks = static_cast<int>(ceil_div(op.vocabulary, kLogitsPerChunk));
  launch(summarize_chunk_kernel, {dim3(arguments.tokens(), chunks), kChunkThreads}, context, arguments,
         summaries);
  launch(finish_row_kernel, {dim3(arguments.tokens()), kCutoffThreads}, context, arguments, summaries,
         chunks);
}

}  // namespace nybble::cuda
