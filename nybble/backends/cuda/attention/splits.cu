#include "nybble/backends/cuda/attention/splits.cuh"
#include "nybble/backends/cuda/issue_loads.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

constexpr int kMergeColumns = 128;  // of a block
constexpr int kMergeWarps = 8;

// One block for each head of each token, with a thread for each column.
__global__ void __launch_bounds__(kMergeColumns)
    merge_few_kernel(const __grid_constant__ AttentionParameters parameters, const Splits splits) {
  static_assert(kFewSplits == 32, "a lane holds each split's tally");
  const HeadShape heads = parameters.op.heads;
  const int head = blockIdx.x;
  const int token = parameters.arguments.first_token() + blockIdx.y;
  const int first = splits.first_of(parameters, token, head);
  const int column = min(threadIdx.x, heads.dimension - 1);

  ptx::let_next_kernel_start();
  const int busy = splits.busy_for_token(parameters, token);
  const float sink = parameters.sink(head);
  ptx::wait_for_previous_kernel();
  const Bf16 gate = heads.gated ? parameters.gate(token, head)[column] : Bf16{};
  float values[kFewSplits];
#pragma unroll
  for (int split = 0; split < kFewSplits; ++split) {
    values[split] = split < busy ? splits.values[(first + split) * heads.dimension + column] : 0;
  }
  finish_issuing_loads();
  const Tally tally = lane_index() < busy ? splits.tallies[first + lane_index()] : Tally{kNoScore, 0};
  const float largest = warp_max(tally.anchor);
  const float factor = exp2f(tally.anchor - largest);
  float normalizer = parameters.normalizer(sink, largest, warp_sum(factor * tally.sum));
  if (heads.gated) normalizer *= sigmoid(__bfloat162float(gate));
  float merged = 0;
#pragma unroll
  for (int split = 0; split < kFewSplits; ++split)
    merged += __shfl_sync(kAllLanes, factor, split) * values[split];
  if (threadIdx.x < heads.dimension)
    parameters.output(token, head)[column] = __float2bfloat16(merged * normalizer);
}

// Merges four columns of a warp's `rounds` splits, which are at most kRounds. The whole block must call it.
template <int kRounds>
__device__ float4 merge_rounds(const float* source, int dimension, const Tally* tallies, int rounds,
                               Tally& total) {
  static_assert(kRounds <= 32, "a lane holds each round's tally");
  float4 values[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round, source += kMergeWarps * dimension) {
    values[round] = round < rounds ? *reinterpret_cast<const float4*>(source) : float4{};
  }
  finish_issuing_loads();
  const Tally tally = lane_index() < rounds ? tallies[lane_index() * kMergeWarps] : Tally{kNoScore, 0};
  total.anchor = warp_max(tally.anchor);
  const float factor = fast_exp2(tally.anchor - total.anchor);
  float4 merged{};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    add_scaled(merged, __shfl_sync(kAllLanes, factor, round), values[round]);
  }
  total.sum = warp_sum(factor * tally.sum);
  return merged;
}

// One block for each kMergeColumns of each head of each token. Warps take the splits in turn, up to kRounds
// of them each, and a lane takes four columns.
template <int kRounds>
__global__ void __launch_bounds__(kMergeWarps * 32, 2)
    merge_many_kernel(const __grid_constant__ AttentionParameters parameters, const Splits splits) {
  constexpr int kFewRounds = kFewSplits / kMergeWarps;
  __shared__ float4 warp_values[kMergeWarps][32];
  __shared__ Tally warp_tallies[kMergeWarps];
  const int warp = warp_index();  // it shuffles, so all lanes must call it
  const int dimension = parameters.op.heads.dimension;
  const int head = blockIdx.x;
  const int token = parameters.arguments.first_token() + blockIdx.y;
  const int first = splits.first_of(parameters, token, head) + warp;
  const int wanted_column = blockIdx.z * kMergeColumns + 4 * lane_index();
  const int column = min(wanted_column, dimension - 4);
  const float* source = splits.values + first * dimension + column;

  ptx::let_next_kernel_start();
  const int busy = splits.busy_for_token(parameters, token);
  const int rounds = ceil_div(busy - warp, kMergeWarps);
  const float sink = parameters.sink(head);
  ptx::wait_for_previous_kernel();
  const uint2 gates = parameters.load_gates(token, head, column);
  Tally tally;
  warp_values[warp][lane_index()] =
      busy <= kFewSplits ? merge_rounds<kFewRounds>(source, dimension, splits.tallies + first, rounds, tally)
                         : merge_rounds<kRounds>(source, dimension, splits.tallies + first, rounds, tally);
  if (lane_index() == 0) warp_tallies[warp] = tally;
  __syncthreads();
  if (warp > 0 || wanted_column >= dimension) return;
  const auto values_of = [&](int other) { return warp_values[other][lane_index()]; };
  const float4 merged =
      merge_warps<kMergeWarps>([&](int other) { return warp_tallies[other]; }, values_of, tally);
  parameters.store_4(token, head, column, parameters.normalizer(sink, tally.anchor, tally.sum), merged,
                     gates);
}

// A thread takes four columns of a token's output through all the busy splits.
__global__ void __launch_bounds__(kMergeColumns, 7)
    merge_columns_kernel(const __grid_constant__ AttentionParameters parameters, const Splits splits) {
  const HeadShape heads = parameters.op.heads;
  const int token = parameters.arguments.first_token() + blockIdx.x;
  const int wanted = 4 * (blockIdx.y * kMergeColumns + threadIdx.x);
  const int head = min(wanted / heads.dimension, heads.query_heads - 1);
  const int column = wanted % heads.dimension;
  const int first = splits.first_of(parameters, token, head);

  ptx::let_next_kernel_start();
  const int busy = splits.busy_for_token(parameters, token);
  const float sink = parameters.sink(head);
  ptx::wait_for_previous_kernel();
  const uint2 gates = parameters.load_gates(token, head, column);
  Tally total{kNoScore, 0};
  float4 merged{};
  for (int done = 0; done < busy; done += kSplitsAtOnce) {
    // The last is what has been merged so far.
    Tally tallies[kSplitsAtOnce + 1];
    float4 values[kSplitsAtOnce + 1];
#pragma unroll
    for (int index = 0; index < kSplitsAtOnce; ++index) {
      const int partial = first + done + index;
      const bool exists = done + index < busy;
      tallies[index] = exists ? splits.tallies[partial] : Tally{kNoScore, 0};
      values[index] =
          exists ? *reinterpret_cast<const float4*>(splits.values + partial * heads.dimension + column)
                 : float4{};
    }
    finish_issuing_loads();
    tallies[kSplitsAtOnce] = total;
    values[kSplitsAtOnce] = merged;
    merged = merge_warps<kSplitsAtOnce + 1>([&](int index) { return tallies[index]; },
                                            [&](int index) { return values[index]; }, total);
  }
  if (wanted >= heads.query_width()) return;
  parameters.store_4(token, head, column, parameters.normalizer(sink, total.anchor, total.sum), merged,
                     gates);
}

}  // namespace

void merge_few_splits(const AttentionParameters& parameters, const Splits& splits,
                      const LaunchContext& context) {
  const HeadShape heads = parameters.op.heads;
  launch(merge_few_kernel,
         {dim3(heads.query_heads, parameters.arguments.tokens()), padded_head(heads.dimension)}, context,
         parameters, splits);
}

void merge_many_splits(const AttentionParameters& parameters, const Splits& splits,
                       const LaunchContext& context) {
  constexpr int kRounds = kMostSplits / kMergeWarps;
  const HeadShape heads = parameters.op.heads;
  // With fewer registers, more of its blocks are in place before the splits finish.
  launch(splits.count <= kMostSplits / 2 ? merge_many_kernel<kRounds / 2> : merge_many_kernel<kRounds>,
         {dim3(heads.query_heads, parameters.arguments.tokens(), ceil_div(heads.dimension, kMergeColumns)),
          kMergeWarps * 32},
         context, parameters, splits);
}

void merge_by_columns(const AttentionParameters& parameters, const Splits& splits,
                      const LaunchContext& context) {
  const int64_t row_blocks = ceil_div(parameters.op.heads.query_width(), 4 * kMergeColumns);
  launch(merge_columns_kernel, {dim3(parameters.arguments.tokens(), row_blocks), kMergeColumns}, context,
         parameters, splits);
}

}  // namespace nybble::cuda
