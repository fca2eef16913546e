// Sampling in two launches. Many warps each summarise a chunk of a row; one block then finishes the row, and
// reads again only the chunks that a filter may keep.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/sampling/cutoff.cuh"

namespace nybble::cuda {
namespace {

constexpr int kChunksPerBlock = 8;

__device__ LogitRow masked_row(const SampleOp::Arguments& arguments) {
  return {row_logits(arguments), static_cast<int>(arguments.logits.columns), arguments.mask_of(blockIdx.x)};
}

// `token` may be past the row's end, with a logit of -infinity.
__device__ uint64_t draw_entry(const SampleOp::Arguments& arguments, const SamplingRow& settings, int token,
                               float logit) {
  const int32_t id = arguments.id_of(min(token, static_cast<int>(arguments.logits.columns) - 1));
  return ranked(fmaf(settings.temperature, settings.noise(id), logit), token);
}

__device__ ChunkSummary merge(ChunkSummary one, ChunkSummary other) {
  return {max(one.winner, other.winner), max(one.largest, other.largest)};
}

__device__ ChunkSummary merge_warp(ChunkSummary own) {
  return {warp_best(own.winner), integer_max(own.largest)};
}

__device__ ChunkSummary merge_block(ChunkSummary own) {
  return reduce_block(own, [](ChunkSummary part) { return merge_warp(part); });
}

// summaries: [tokens, chunks]
__global__ void __launch_bounds__(kChunksPerBlock * 32)
    summarize_chunk_kernel(const SampleOp::Arguments arguments, ChunkSummary* summaries, int chunks) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int chunk = blockIdx.y * kChunksPerBlock + warp_index();
  if (chunk >= chunks) return;
  const SamplingRow settings = arguments.rows[blockIdx.x];
  const bool draws_here = !settings.greedy() && !settings.filtered();
  ChunkSummary summary{};
  masked_row(arguments).for_chunk(chunk, [&](int token, float logit) {
    summary =
        merge(summary, {draws_here ? draw_entry(arguments, settings, token, logit) : ranked(logit, token),
                        ordered_key(logit)});
  });
  summary = merge_warp(summary);
  if (lane_index() == 0) summaries[blockIdx.x * chunks + chunk] = summary;
}

__global__ void __launch_bounds__(kCutoffThreads, 1)
    finish_row_kernel(const SampleOp::Arguments arguments, const ChunkSummary* summaries, int chunks) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const SamplingRow settings = arguments.rows[blockIdx.x];
  summaries += blockIdx.x * chunks;
  ChunkSummary row{};
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kCutoffThreads) row = merge(row, summaries[chunk]);
  row = merge_block(row);
  const float largest = from_ordered_key(row.largest);

  if (settings.filtered() && isfinite(largest)) {
    const RowDepths depths(masked_row(arguments), summaries, chunks, largest, settings.temperature);
    ChunkSummary kept{};
    depths.for_each_token(filter_cutoff(depths, settings), [&](int token, float logit, uint32_t) {
      kept.winner = max(kept.winner, draw_entry(arguments, settings, token, logit));
    });
    row = merge_block(kept);
  }
  if (threadIdx.x == 0) {
    const int32_t token = settings.given_token == kNoToken ? token_of(row.winner) : settings.given_token;
    arguments.token_ids[blockIdx.x] = isfinite(largest) ? arguments.id_of(token) : kNoToken;
  }
}

}  // namespace

void launch_sample(const SampleOp& op, const SampleOp::Arguments& arguments, const LaunchContext& context) {
  auto* summaries = reinterpret_cast<ChunkSummary*>(context.workspace);
  const auto chunks = static_cast<int>(ceil_div(op.vocabulary, kLogitsPerChunk));
  if (arguments.adjustments != nullptr) launch_adjustment(arguments, context);
  const dim3 blocks(arguments.tokens(), ceil_div(chunks, kChunksPerBlock));
  launch(summarize_chunk_kernel, {blocks, kChunksPerBlock * 32}, context, arguments, summaries, chunks);
  launch(finish_row_kernel, {dim3(arguments.tokens()), kCutoffThreads}, context, arguments, summaries,
         chunks);
  if (arguments.adjustments != nullptr) launch_restoration(arguments, context);
  if (arguments.reports != nullptr) launch_logprobs(arguments, context);
}

}  // namespace nybble::cuda
