// How pre, the head and the fused form get a tile of 8 tokens. A warp takes 32 columns, and its lane 4·g + t
// has token g and columns 8·t to 8·t + 7.
#pragma once

#include "nybble/backends/cuda/mhc/streams.cuh"
#include "nybble/backends/cuda/ptx/async_copy.cuh"

namespace nybble::cuda::mhc {

// The last dimension of the grid deals out the tiles.
__device__ inline int tile_of(int round) { return round * gridDim.y + blockIdx.y; }

template <class Op>
constexpr bool kIsFused = std::is_same_v<Op, MhcPostPreOp>;

// The three operations in one shape.
struct Problem {
  MhcPreOp::Arguments pre;
  MhcSettings settings;
  MhcPostOp::Arguments post = {};          // of the fused form
  const int32_t* selected_rows = nullptr;  // of the head
  int tile_tokens = kTileTokens;

  static Problem of(const MhcPreOp& op, const MhcPreOp::Arguments& arguments) {
    return {arguments, op.settings};
  }
  static Problem of(const MhcHeadOp& op, const MhcHeadOp::Arguments& arguments) {
    return {{arguments.residual, arguments.weights, {}, arguments.output},
            op.settings,
            {},
            arguments.selected_rows};
  }
  static Problem of(const MhcPostPreOp& op, const MhcPostPreOp::Arguments& arguments) {
    return {arguments.pre(), op.settings, arguments.post};
  }

  __host__ __device__ int tokens() const { return static_cast<int>(pre.layer_input.rows); }
  __host__ __device__ int tiles() const { return ceil_div(tokens(), tile_tokens); }
  __host__ __device__ int hidden() const { return static_cast<int>(pre.layer_input.columns); }

  // Where this round's tile has no such place, a token past the last.
  __device__ int token_at(int round, int place = lane_index() / 4) const {
    return place < tile_tokens ? tile_of(round) * tile_tokens + place : tokens();
  }
  __device__ const Bf16* selected_residual(int token) const {
    return pre.residual.row<Bf16>(selected_rows != nullptr ? selected_rows[token] : token);
  }
  template <class Op>
  __device__ const Bf16* first_residual(int token) const {
    if constexpr (std::is_same_v<Op, MhcHeadOp>) return selected_residual(token);
    return (kIsFused<Op> ? post.residual : pre.residual).template row<Bf16>(token);
  }
  __device__ bool normalizes() const { return pre.weights.norm.data != nullptr; }
  __device__ bool has(int token, int column) const { return token < tokens() && column < hidden(); }
  __device__ float over_hidden(float sum) const {
    return sum * fast_reciprocal(static_cast<float>(hidden()));
  }
  __device__ float inverse_rms(float squares) const {
    return nybble::mhc::inverse_rms(settings, over_hidden(squares) * (1.0F / kMhcStreams));
  }
};

__device__ inline int lane_column(int warp) { return warp * kWarpColumns + lane_index() % 4 * kChunkColumns; }

// Jobs for one warp go to different warps, as far as the block has them.
enum class Job { kSendCollapseSums, kSendOwnedMixes, kReceive, kCopyPostWeights, kSinkhorn };
__device__ inline bool is_warp_for(Job job) {
  return threadIdx.x / 32 == min(static_cast<unsigned>(job), blockDim.x / 32 - 1);
}

// In shared memory: post's weights for two rounds.
struct alignas(16) PostWeights {
  TargetWeights rounds[2][kTileTokens][kMhcStreams];
};
static_assert(sizeof(PostWeights) == kPostWeightsBytes);

// In each round a block calls residual(), load() for the next round, synchronize() and store(). Without
// kLoops there is only round 0.
template <class Op, bool kLoops>
class TileInput {
 public:
  __device__ TileInput(const Problem& problem, PostWeights& weights, int column)
      : problem_(problem), weights_(weights), column_(column) {
    load(0);
    if constexpr (kIsFused<Op>) {
      copy_weights(0);
      if (kLoops) copy_weights(1);
      synchronize();
    }
  }

  // The residual that pre takes. Past the last column it is zeros.
  __device__ Streams residual(int round) const { return kIsFused<Op> ? after_post(round) : streams_; }

  // Past the last token the values stay as they were, and reach only sums that are never used.
  __device__ void load(int round) {
    const int token = problem_.token_at(round);
    if (!problem_.has(token, column_)) return;
    streams_ = Streams::load(problem_.first_residual<Op>(token) + column_, problem_.hidden());
    if constexpr (kIsFused<Op>) {
      layer_output_ = PackedChunk<Bf16>::load(problem_.post.layer_output.template row<Bf16>(token) + column_);
    }
  }

  __device__ static void synchronize() {
    if (kIsFused<Op>) ptx::wait_for_copies<0>();
    __syncthreads();
  }

  // Only the fused form makes a new residual.
  __device__ void store(const Streams& residual, int round) const {
    if constexpr (kIsFused<Op>) {
      if (kLoops) copy_weights(round + 2);
      if (!problem_.has(problem_.token_at(round), column_)) return;
      residual.store(problem_.post.output.template row<Bf16>(problem_.token_at(round)) + column_,
                     problem_.hidden());
    }
  }

 private:
  __device__ Streams after_post(int round) const {
    struct alignas(16) TokenWeights {
      TargetWeights targets[kMhcStreams];
    };
    const auto own = *reinterpret_cast<const TokenWeights*>(weights_.rounds[round % 2][lane_index() / 4]);
    return streams_.after_post(layer_output_, own.targets);
  }

  __device__ void copy_weights(int round) const {
    const int token = problem_.token_at(round);
    if (is_warp_for(Job::kCopyPostWeights) && token < problem_.tokens()) {
      const int target = lane_index() % 4;
      TargetWeights& own = weights_.rounds[round % 2][lane_index() / 4][target];
      const MhcMixing& mixing = problem_.post.mixing;
      ptx::copy_4(ptx::shared_address(&own.post), mixing.post.row<float>(token) + target);
#pragma unroll
      for (int source = 0; source < kMhcStreams; ++source) {
        ptx::copy_4(ptx::shared_address(&own.sources[source]),
                    mixing.combination.row<float>(token) + source * kMhcStreams + target);
      }
    }
    ptx::commit_copies();
  }

  const Problem& problem_;
  PostWeights& weights_;
  int column_;
  Streams streams_;
  PackedChunk<Bf16> layer_output_;
};

}  // namespace nybble::cuda::mhc
