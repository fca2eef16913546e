// Sampling in two launches. Many blocks each summarise a chunk of a row; one block then finishes the row, and
// reads its logits again only if a filter asks for it.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/sampling/cutoff.cuh"

namespace nybble::cuda {
namespace {

constexpr int kChunkThreads = 256;

// `token` may be past the row's end, with a logit of -infinity.
__device__ uint64_t draw_entry(const SampleOp::Arguments& arguments, const SamplingRow& settings, int token,
                               float logit) {
  const int32_t id = arguments.id_of(min(token, static_cast<int>(arguments.logits.columns) - 1));
  return ranked(fmaf(settings.temperature, settings.noise(id), logit), token);
}

__device__ ChunkSummary merge(ChunkSummary one, ChunkSummary other) {
  return {max(one.winner, other.winner), max(one.largest, other.largest)};
}

__device__ ChunkSummary merge_block(ChunkSummary own) {
  return reduce_block(own, [](ChunkSummary part) {
    return ChunkSummary{warp_best(part.winner), integer_max(part.largest)};
  });
}

__global__ void __launch_bounds__(kChunkThreads)
    summarize_chunk_kernel(const SampleOp::Arguments arguments, ChunkSummary* summaries) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const SamplingRow settings = arguments.rows[blockIdx.x];
  const int first = blockIdx.y * kLogitsPerChunk + threadIdx.x;
  float logits[kLogitsPerChunk / kChunkThreads];
  load_logits<kChunkThreads>(row_logits(arguments), static_cast<int>(arguments.logits.columns),
                             arguments.mask_of(blockIdx.x), first, logits);
  const bool draws_here = !settings.greedy() && !settings.filtered();
  ChunkSummary summary{};
#pragma unroll
  for (int index = 0; index < kLogitsPerChunk / kChunkThreads; ++index) {
    const float logit = logits[index];
    const int token = first + index * kChunkThreads;
    summary =
        merge(summary, {draws_here ? draw_entry(arguments, settings, token, logit) : ranked(logit, token),
                        ordered_key(logit)});
  }
  summary = merge_block(summary);
  if (threadIdx.x == 0) summaries[blockIdx.x * gridDim.y + blockIdx.y] = summary;
}

__global__ void __launch_bounds__(kCutoffThreads, 1)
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
    const RowDepths depths(row_logits(arguments), static_cast<int>(arguments.logits.columns),
                           arguments.mask_of(blockIdx.x), largest, settings.temperature);
    ChunkSummary kept{};
    depths.for_each(filter_cutoff(depths, settings), [&](int token, float logit, uint32_t) {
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
  launch(summarize_chunk_kernel, {dim3(arguments.tokens(), chunks), kChunkThreads}, context, arguments,
         summaries);
  launch(finish_row_kernel, {dim3(arguments.tokens()), kCutoffThreads}, context, arguments, summaries,
         chunks);
  if (arguments.adjustments != nullptr) launch_restoration(arguments, context);
  if (arguments.reports != nullptr) launch_logprobs(arguments, context);
}

}  // namespace nybble::cuda
