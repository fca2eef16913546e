// Log-probabilities of a row's token and of its likeliest ones, by one block. Every thread offers its best
// logit, and only the thread that wins a place reads its share of the row again.
#include "nybble/backends/cuda/block_sum.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/sampling/row.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 1024;

__device__ uint64_t own_best_below(const LogitRow& row, uint64_t limit) {
  uint64_t best = 0;
  row.for_own<kThreads>([&](int token, float logit) {
    if (ranked(logit, token) < limit) best = max(best, ranked(logit, token));
  });
  return best;
}

__device__ uint64_t block_best(uint64_t own) {
  return reduce_block(own, [](uint64_t entry) { return warp_best(entry); });
}

__global__ void __launch_bounds__(kThreads) logprobs_kernel(const SampleOp::Arguments arguments) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const auto vocabulary = static_cast<int>(arguments.logits.columns);
  const int places = min(arguments.rows[blockIdx.x].top_logprobs, vocabulary);
  const int32_t token = arguments.token_ids[blockIdx.x];
  if (places < 0 || token == kNoToken) return;

  const LogitRow row{row_logits(arguments), vocabulary};
  uint64_t own = own_best_below(row, UINT64_MAX);
  const float largest = score_of(block_best(own));
  float mass = 0;
  row.for_own<kThreads>([&](int, float logit) { mass += __expf(logit - largest); });
  const float log_mass = logf(block_sum(mass));

  LogprobReport& report = arguments.reports[blockIdx.x];
  if (threadIdx.x == 0) report.logprob = row.logits[token] - largest - log_mass;
  for (int place = 0; place < places; ++place) {
    if (block_best(own) != own) continue;
    report.top_tokens[place] = token_of(own);
    report.top_logprobs[place] = score_of(own) - largest - log_mass;
    if (place + 1 < places) own = own_best_below(row, own);
  }
}

}  // namespace

void launch_logprobs(const SampleOp::Arguments& arguments, const LaunchContext& context) {
  launch(logprobs_kernel, {dim3(arguments.tokens()), kThreads}, context, arguments);
}

}  // namespace nybble::cuda
