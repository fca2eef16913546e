// A warp's part of pre: 32 columns of a tile of 8 tokens. Lane 4·g + t has token g, and columns 8·t to 8·t
// + 7.
//
// Those chunks are already B operands of mma.sync, because a sum does not care in which order it takes the
// columns. The float32 projection is the A operand, as the sum of two bf16 values: 16 bits, where TF32
// has 11.
#pragma once

#include "nybble/backends/cuda/mhc/streams.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda::mhc {

// Pre, the head and the fused form, in one shape.
struct Problem {
  MhcPreOp::Arguments pre;
  MhcSettings settings;
  MhcPostOp::Arguments post = {};  // of the fused form

  static Problem of(const MhcPreOp& op, const MhcPreOp::Arguments& arguments) {
    return {arguments, op.settings};
  }
  static Problem of(const MhcHeadOp& op, const MhcHeadOp::Arguments& arguments) {
    return {{arguments.residual, arguments.weights, {}, arguments.output}, op.settings};
  }
  static Problem of(const MhcPostPreOp& op, const MhcPostPreOp::Arguments& arguments) {
    return {arguments.pre(), op.settings, arguments.post};
  }

  __host__ __device__ int tokens() const { return static_cast<int>(pre.residual.rows); }
  __host__ __device__ int tiles() const { return ceil_div(tokens(), kTileTokens); }
  __host__ __device__ int hidden() const { return static_cast<int>(pre.layer_input.columns); }

  __device__ float inverse_rms(float squares) const {
    return nybble::mhc::inverse_rms(settings, squares / static_cast<float>(kMhcStreams * hidden()));
  }
};

__device__ inline int lane_token(int tile) { return tile * kTileTokens + lane_index() / 4; }
__device__ inline int lane_column(int warp) { return warp * kWarpColumns + lane_index() % 4 * kChunkColumns; }

// A lane's input for one tile. Past the last token or column it is zeros.
template <class Op>
class TileInput {
 public:
  __device__ TileInput(const Problem& problem, int token, int column) {
    if (token >= problem.tokens()) return;
    if constexpr (kFused) own_target_ = TargetWeights::load(problem.post.mixing, token, lane_index() % 4);
    if (column >= problem.hidden()) return;
    streams_ = Streams::load(kFused ? problem.post.residual : problem.pre.residual, token, column);
    if constexpr (kFused) {
      layer_output_ = PackedChunk<Bf16>::load(problem.post.layer_output.row<Bf16>(token) + column);
    }
  }

  // The residual that pre takes, which the fused form also stores. The whole warp calls it.
  __device__ Streams residual(const Problem& problem, int token, int column) const {
    if constexpr (kFused) {
      const Streams mixed = streams_.after_post(layer_output_, [&](int target) {
        TargetWeights weights = own_target_;
        weights.post = __shfl_sync(kAllLanes, weights.post, target, 4);
#pragma unroll
        for (float& source : weights.sources) source = __shfl_sync(kAllLanes, source, target, 4);
        return weights;
      });
      if (token < problem.tokens() && column < problem.hidden())
        mixed.store(problem.post.output, token, column);
      return mixed;
    } else {
      return streams_;
    }
  }

 private:
  static constexpr bool kFused = std::is_same_v<Op, MhcPostPreOp>;

  Streams streams_;
  PackedChunk<Bf16> layer_output_;
  TargetWeights own_target_;
};

// In shared memory.
template <class Op>
struct WarpProjection {
  static constexpr int kMixGroups = ceil_div(kMixes<Op>, 8);

  // Each lane reads only what it wrote. Rows 0 to 7 are a group's rounded values, and rows 8 to 15 the rest.
  uint4 operands[kMhcStreams][kMixGroups][2][32];
  TileSums sums;

  __device__ void load(const Problem& problem, int column) {
    PackedChunk<float> exact[kMhcStreams][kMixGroups];  // all in flight at once
#pragma unroll
    for (int index = 0; index < kMhcStreams * kMixGroups; ++index) {
      const int stream = index / kMixGroups;
      const int mix = index % kMixGroups * 8 + lane_index() / 4;
      if (mix >= kMixes<Op> || column >= problem.hidden()) continue;
      exact[stream][index % kMixGroups] = PackedChunk<float>::load(
          problem.pre.weights.projection + (mix * kMhcStreams + stream) * problem.hidden() + column);
    }
#pragma unroll
    for (int index = 0; index < kMhcStreams * kMixGroups; ++index) {
      Chunk values = exact[index / kMixGroups][index % kMixGroups].unpack();
      const auto rounded = PackedChunk<Bf16>::of(values);
      values.add_scaled(-1, rounded.unpack());
      const auto rest = PackedChunk<Bf16>::of(values);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        operands[index / kMixGroups][index % kMixGroups][step][lane_index()] = {
            rounded.words[2 * step], rest.words[2 * step], rounded.words[2 * step + 1],
            rest.words[2 * step + 1]};
      }
    }
  }

  // Fills `sums`.
  __device__ void project(const Streams& residual) {
    float mixes[kMixGroups][4] = {};
    float token_products[4] = {};  // of each token with each, whose diagonal is the sums of squares
#pragma unroll
    for (int index = 0; index < 2 * kMhcStreams; ++index) {
      const uint32_t* pairs = residual.chunks[index / 2].words + index % 2 * 2;
#pragma unroll
      for (int group = 0; group < kMixGroups; ++group) {
        ptx::mma(mixes[group], operands[index / 2][group][index % 2][lane_index()], pairs[0], pairs[1]);
      }
      ptx::mma(token_products, {pairs[0], 0, pairs[1], 0}, pairs[0], pairs[1]);
    }
    const int row = lane_index() / 4;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int token = lane_index() % 4 * 2 + index;
#pragma unroll
      for (int group = 0; group < kMixGroups; ++group) {
        sums.mixes[token][group * 8 + row] = mixes[group][index] + mixes[group][2 + index];
      }
      if (token == row) sums.squares[token] = token_products[index];
    }
  }
};

// Floats `4 · quad` to `4 · quad + 3` of TileSums, added over the block's warps.
template <class Op>
__device__ float4 sum_over_warps(const WarpProjection<Op>* warps, int quad) {
  static_assert(sizeof(WarpProjection<Op>) == kWarpSharedBytes<Op>);
  float4 total = {};
#pragma unroll 4
  for (int warp = 0; warp < blockDim.x / 32; ++warp) {
    add_scaled(total, 1, reinterpret_cast<const float4*>(&warps[warp].sums)[quad]);
  }
  return total;
}

}  // namespace nybble::cuda::mhc
