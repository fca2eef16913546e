// A warp's part of the projection, on mma.sync.
//
// The chunks of tile_input.cuh are already B operands, because a sum may take the columns in any order.
// The float32 projection is the A operand, as the sum of two bf16 values: 16 bits, where TF32 has 11.
#pragma once

#include "nybble/backends/cuda/mhc/tile_input.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda::mhc {

// A lane's share of TileSums. Lane 4·g + t has mixes g, g + 8 and g + 16 of tokens 2·t and 2·t + 1.
template <int kMixGroups>
struct LaneSums {
  float mixes[kMixGroups][2] = {};
  float squares = 0;  // of token g, if that is one of the two

  __device__ void store(TileSums& sums) const {
    const int row = lane_index() / 4;
#pragma unroll
    for (int index = 0; index < 2 * kMixGroups; ++index) {
      const int token = lane_index() % 4 * 2 + index % 2;
      const int mix = index / 2 * 8 + row;
      (mix < kMhcStreams ? sums.collapse.mixes[token][mix] : sums.mixing[token][mix - kMhcStreams]) =
          mixes[index / 2][index % 2];
    }
    if (row / 2 == lane_index() % 4) sums.collapse.squares[row] = squares;
  }
};

// In shared memory.
template <class Op>
struct WarpProjection {
  static constexpr int kMixGroups = ceil_div(kMixes<Op>, 8);

  // [stream][group of 8 mixes][step][lane]. Rows 0 to 7 are rounded values, and rows 8 to 15 their errors.
  uint4 operands[kMhcStreams][kMixGroups][2][32];
  TileSums sums;

  // Eight lanes read the warp's columns of one row, and the four values that each gets make one operand.
  __device__ void load(const Problem& problem, int warp) {
    constexpr int kLoads = 2 * kMixGroups;
    // Past the last column any values will do, because they meet zeros.
    const int column = min(warp * kWarpColumns + lane_index() % 8 * 4, problem.hidden() - 4);
    const float* first =
        problem.pre.weights.projection + lane_index() / 8 * kMhcStreams * problem.hidden() + column;
    float4 exact[kMhcStreams][kLoads] = {};  // all in flight at once
#pragma unroll
    for (int index = 0; index < kMhcStreams * kMixes<Op> / 4; ++index) {
      const int stream = index % kMhcStreams;
      const int first_mix = index / kMhcStreams * 4;
      exact[stream][first_mix / 4] = __ldcg(
          reinterpret_cast<const float4*>(first + (first_mix * kMhcStreams + stream) * problem.hidden()));
    }
#pragma unroll
    for (int index = 0; index < kMhcStreams * kLoads; ++index) {
      float4 values = exact[index / kLoads][index % kLoads];
      const uint2 rounded{pack_bf16(values.x, values.y), pack_bf16(values.z, values.w)};
      add_scaled(values, -1, unpack<Bf16>(rounded.x, rounded.y));
      operands[index / kLoads][index % kLoads / 2][lane_index() % 2][index % 2 * 16 + lane_index() / 2] = {
          rounded.x, pack_bf16(values.x, values.y), rounded.y, pack_bf16(values.z, values.w)};
    }
    __syncwarp();
  }

  using Sums = LaneSums<kMixGroups>;

  __device__ Sums project(const Streams& residual) const {
    float mixes[kMixGroups][4] = {};
    float token_products[4] = {};  // of each token with each, whose diagonal is the sums of squares
#pragma unroll
    for (int index = 0; index < 2 * kMhcStreams; ++index) {
      const int stream = index % kMhcStreams;
      const int step = index / kMhcStreams;
      const uint32_t* pairs = residual.chunks[stream].words + 2 * step;
#pragma unroll
      for (int group = 0; group < kMixGroups; ++group) {
        ptx::mma(mixes[group], operands[stream][group][step][lane_index()], pairs[0], pairs[1]);
      }
      ptx::mma(token_products, {pairs[0], 0, pairs[1], 0}, pairs[0], pairs[1]);
    }
    Sums own{.squares = lane_index() / 4 % 2 == 0 ? token_products[0] : token_products[1]};
#pragma unroll
    for (int index = 0; index < 2 * kMixGroups; ++index) {
      own.mixes[index / 2][index % 2] = mixes[index / 2][index % 2] + mixes[index / 2][2 + index % 2];
    }
    return own;
  }
};

constexpr int kCollapseQuads = sizeof(CollapseSums) / sizeof(float4);

// Floats `4 · quad` to `4 · quad + 3` of TileSums, added over the block's warps.
template <class Op>
__device__ float4 sum_over_warps(const WarpProjection<Op>* warps, int quad) {
  static_assert(sizeof(WarpProjection<Op>) == warp_shared_bytes<Op>());
  float4 total = {};
#pragma unroll 8
  for (int warp = 0; warp < blockDim.x / 32; ++warp) {
    add_scaled(total, 1, reinterpret_cast<const float4*>(&warps[warp].sums)[quad]);
  }
  return total;
}

}  // namespace nybble::cuda::mhc
