// What the sampling kernels share. Each gives a row of logits to the blocks with the same blockIdx.x.
#pragma once

#include "nybble/backends/cuda/sampling/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

__device__ inline float* row_logits(const SampleOp::Arguments& arguments) {
  return static_cast<float*>(arguments.logits.data) + blockIdx.x * arguments.logits.row_stride;
}

// A score and a token in one integer. The greatest has the best score, and among equal scores the lowest id.
__device__ inline uint64_t ranked(float score, int token) {
  return uint64_t{ordered_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline float score_of(uint64_t entry) {
  return from_ordered_key(static_cast<uint32_t>(entry >> 32));
}
__device__ inline int32_t token_of(uint64_t entry) { return static_cast<int32_t>(~entry); }

__device__ inline uint64_t warp_best(uint64_t own) {
  const auto own_score = static_cast<uint32_t>(own >> 32);
  const uint32_t score = integer_max(own_score);
  return uint64_t{score} << 32 | integer_max(own_score == score ? static_cast<uint32_t>(own) : 0);
}

// Gives every thread the reduction over the block. A default Value must change nothing.
template <class Value, class WarpReduce>
__device__ Value reduce_block(Value own, WarpReduce reduce_warp) {
  __shared__ Value warps[32];
  own = reduce_warp(own);
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  return reduce_warp(lane_index() < blockDim.x / 32 ? warps[lane_index()] : Value{});
}

// The block's row of logits. A mask is applied as they are read, which leaves them as they are for the
// log-probabilities, and costs a row without one a branch.
struct LogitRow {
  const float* logits;
  int vocabulary;
  TokenMask mask = {};

  // Calls visit(token, logit) for eight tokens, every kStride-th from `first` on, whose loads overlap.
  // Those past the row's end have -infinity.
  static constexpr int kInFlight = 8;
  template <int kStride, class Visit>
  __device__ void for_batch(int first, Visit visit) const {
    float batch[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const int token = first + index * kStride;
      batch[index] = token < vocabulary ? logits[token] : -INFINITY;
    }
    if (mask.words != nullptr) {
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        batch[index] = mask.apply(min(first + index * kStride, vocabulary - 1), batch[index]);
      }
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) visit(first + index * kStride, batch[index]);
  }

  // This lane's share of a chunk.
  template <class Visit>
  __device__ void for_chunk(int chunk, Visit visit) const {
    static_assert(kLogitsPerChunk == 32 * kInFlight);
    for_batch<32>(chunk * kLogitsPerChunk + lane_index(), visit);
  }

  // This thread's share of the row.
  template <int kThreads, class Visit>
  __device__ void for_own(Visit visit) const {
    for (int first = threadIdx.x; first < vocabulary; first += kInFlight * kThreads) {
      for_batch<kThreads>(first, visit);
    }
  }
};

// The launches before and after the draw, for the arguments that ask for them.
void launch_adjustment(const SampleOp::Arguments& arguments, const LaunchContext& context);
void launch_restoration(const SampleOp::Arguments& arguments, const LaunchContext& context);
void launch_logprobs(const SampleOp::Arguments& arguments, const LaunchContext& context);

}  // namespace nybble::cuda
