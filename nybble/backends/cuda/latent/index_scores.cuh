// The indexer's scores for a warp's tile of keys, on mma.sync or on wgmma.
#pragma once

#include "nybble/backends/cuda/latent/index_keys.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "nybble/backends/cuda/ptx/wgmma_attention.cuh"
#endif

namespace nybble::cuda {

// Operand A for each step of a product: one half of a tile.
struct KeyOperands {
  static constexpr int kSteps = kIndexDimension / 16;
  uint4 steps[kSteps];

  template <class Keys>
  __device__ KeyOperands(const Keys& keys, int half) {
#pragma unroll
    for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
      const uint4 low = keys.chunk(2 * half, chunk);
      const uint4 high = keys.chunk(2 * half + 1, chunk);
      steps[2 * chunk] = {low.x, high.x, low.y, high.y};
      steps[2 * chunk + 1] = {low.z, high.z, low.w, high.w};
    }
  }
};

// This lane's heads' part of its keys' scores.
template <class Keys>
class HeadSums {
 public:
  // `products` is the two tiles of sums that one half of the keys and a group of 16 heads give.
  __device__ void add(int half, const float (*products)[4], float4 weights) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto rectified = [&](int head) {
        return Keys::rectified(products[head / 2][2 * row + head % 2]);
      };
      float& sum = sums_[2 * half + row];
      sum = fmaf(weights.y, rectified(1), fmaf(weights.x, rectified(0), sum));
      sum = fmaf(weights.w, rectified(3), fmaf(weights.z, rectified(2), sum));
    }
  }

  // Of scored_key(). Each exchange halves the keys that a lane has, and doubles the heads in their sums.
  __device__ float total() const {
    const auto exchange = [](float low, float high, int distance) {
      const bool keeps_high = (lane_index() & distance) != 0;
      return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
    };
    return exchange(exchange(sums_[0], sums_[1], 1), exchange(sums_[2], sums_[3], 1), 2);
  }

 private:
  float sums_[kOwnKeys] = {};
};

template <class StoredAs>
struct WarpScores {
  using Keys = StoredAs;
  static constexpr int kWarpsInStep = 1;

  __device__ static void publish_queries() {}

  __device__ static float of(const Keys& keys, const IndexQueries& queries, int heads) {
    const KeyOperands halves[] = {{keys, 0}, {keys, 1}};
    HeadSums<Keys> sums;
    // The swizzle repeats, so all other addresses are at constant distances from these.
    ptx::SharedAddress rows[2];
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk)
      rows[chunk] = queries.address(lane_index() % 8, 4 * chunk + lane_index() / 8);
#pragma unroll 1
    for (int group = 0; group < heads / kIndexHeadsAtOnce; ++group) {
      float products[2][2][4] = {};  // by half of the keys, and of the heads
#pragma unroll
      for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          const uint4 query =
              ptx::load_matrices(rows[chunk % 2] + IndexQueries::offset(8 * tile, chunk / 2 * 8));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            ptx::mma(products[half][tile], halves[half].steps[2 * chunk], query.x, query.y);
            ptx::mma(products[half][tile], halves[half].steps[2 * chunk + 1], query.z, query.w);
          }
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) sums.add(half, products[half], queries.weights(group));
#pragma unroll
      for (ptx::SharedAddress& row : rows) row += IndexQueries::offset(kIndexHeadsAtOnce, 0);
    }
    return keys.finish(sums.total());
  }
};

// On Hopper a warp's mma.sync keeps the others from expanding keys meanwhile, and wgmma does not. For other
// GPUs this compiles, and is never launched.
struct WarpgroupScores {
  using Keys = Fp4Keys;
  static constexpr int kWarpsInStep = 4;

  __device__ static void publish_queries() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    ptx::fence_async_proxy();
#endif
  }

  __device__ static float of(const Keys& keys, const IndexQueries& queries, int /*heads*/) {
    HeadSums<Keys> sums;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      KeyOperands operands(keys, half);
#pragma unroll
      for (uint4& step : operands.steps) step = ptx::pinned(step);
      const auto heads_at = [&](int step) { return ptx::input_descriptor(queries.address(0, 2 * step)); };
      float products[kMostIndexHeads / 8][4];
      ptx::wgmma_fence();
      ptx::add_scores<true>(products, operands.steps[0], heads_at(0));
#pragma unroll
      for (int step = 1; step < KeyOperands::kSteps; ++step)
        ptx::add_scores<false>(products, operands.steps[step], heads_at(step));
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin_all(products);
#pragma unroll
      for (int group = 0; group < kMostIndexHeads / kIndexHeadsAtOnce; ++group)
        sums.add(half, products + 2 * group, queries.weights(group));
    }
#else
    __trap();
#endif
    return keys.finish(sums.total());
  }
};

}  // namespace nybble::cuda
