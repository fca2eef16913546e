// The product for few tokens, where only memory speed and latency matter.
//
// A warp streams its part of one strip, and the matching columns of the input, through a private ring in
// shared memory, so warps never wait for each other until they add up their sums. The weights are the tensor
// core's A operand and the tokens its 8 columns.
#pragma once

#include "nybble/backends/cuda/product/tile_product.cuh"
#include "nybble/backends/cuda/weights/tile_source.cuh"

namespace nybble::cuda {

// Two blocks of 640 threads means 48 registers a thread, so that the 40 warps of two neighbouring kernels fit
// on one multiprocessor of Hopper. Lookup words need 56. The other tiles would spill, and so would these on
// other GPUs.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define NYBBLE_STRIP_KERNEL(Tile)                                                        \
  __global__ void __launch_bounds__((std::is_same_v<Tile, Mxfp4Tile<true>>) ? 576 : 640, \
                                    kIsCommonFp4<Tile> ? 2 : 1)
#else
#define NYBBLE_STRIP_KERNEL(Tile) __global__ void __launch_bounds__(640, 1)
#endif

// [tokens, columns] of 16-bit values.
struct InputRows {
  const Bits16* data;
  int64_t row_stride;
  int tokens;
};

template <class Tile, int kTokens>
class StripProduct {
 public:
  static_assert(kTokens == 1 || kTokens == 8);
  static constexpr int kStages = strip_stages(Tile::kFormat);
  static constexpr int kRingBytes = strip_ring_bytes(Tile::kFormat, kTokens);

  // This warp takes part `part` of `parts` of the strip's tiles. Rings may overlap in stages that no warp
  // uses.
  __device__ StripProduct(const WeightView& weight, int expert, int strip, int part, int parts,
                          int ring_stride = kRingBytes)
      : weight_(weight),
        ring_stride_(ring_stride),
        ring_(dynamic_shared_memory() + warp_index() * ring_stride) {
    const int first_tile = weight.geometry.tiles * part / parts;
    end_tile_ = weight.geometry.tiles * (part + 1) / parts;
    tiles_ = end_tile_ - first_tile;
    column_ = first_tile * kTileColumns + lane_index() % 8 * 8;
    next_weights_ = {weight, expert, strip, first_tile};
  }

  // Fills the ring with weights. It may run before the previous kernel has finished.
  __device__ void prefetch_weights() {
#pragma unroll 1
    for (int tile = 0; tile < min(kStages, tiles_); ++tile) copy_next_weights(tile * kStageBytes);
    weights_prefetched_ = true;
  }

  // Leaves this warp's partial sums in the layout of a C operand. After prefetch_weights() the first copies
  // are of the input alone, and `kUnrolled` starts them sooner, for a few registers.
  template <bool kUnrolled = false>
  __device__ void multiply(const InputRows& input, float (&sums)[4]) {
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      next_input_[pass] = input.data + copied_token(pass) * input.row_stride + column_;
    }
#pragma unroll(kUnrolled ? kStages : 1)
    for (int tile = 0; tile < kStages; ++tile) {
      if (tile < tiles_) {
        if (!weights_prefetched_) copy_next_weights(tile * kStageBytes);
        copy_next_input(input.tokens, tile * kStageBytes);
      }
      ptx::commit_copies();
    }
    multiply_tiles(
        [&](int stage) {
          return InputTile{load_input(stage, 0), load_input(stage, 4)};
        },
        [&](int stage) { copy_next_input(input.tokens, stage); }, sums);
  }

  // The same after prefetch_weights(), for one token whose whole padded row is in shared memory.
  __device__ void multiply_shared(const void* row, float (&sums)[4]) {
#pragma unroll
    for (int tile = 0; tile < kStages; ++tile) ptx::commit_copies();
    ptx::SharedAddress next =
        ptx::shared_address(row) + column_ / kTileColumns * kInputTileBytes + lane_index() / 8 * 16;
    multiply_tiles(
        [&](int) {
          const InputTile operands = load_input_tile(next);
          next += kInputTileBytes;
          return operands;
        },
        [](int) {}, sums);
  }

  // Called by the whole block. Warp 0 ends with the total of every warp's sums, added in a fixed order.
  __device__ void add_across_warps(float (&sums)[4]) const {
    __syncwarp();
    reinterpret_cast<float4*>(ring_)[lane_index()] = ptx::as_vector(sums);
    __syncthreads();
    if (threadIdx.x >= 32) return;
    float4 total{};
#pragma unroll 4
    for (int warp = 0; warp < blockDim.x / 32; ++warp) {
      add_scaled(total, 1, reinterpret_cast<const float4*>(ring_ + warp * ring_stride_)[lane_index()]);
    }
    ptx::assign(sums, total);
  }

 private:
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  static constexpr int kStageBytes = kRingBytes / kStages;
  static constexpr int kCopyPasses = ceil_div(kTokens, 4);
  // Every block reads the same few lines, and for several tokens the slices of L2 that hold them fall behind.
  static constexpr bool kCachesInput = kTokens > 1;

  // load(stage) gives a tile's input, and refill(stage) starts the copy of a later one's.
  template <class Load, class Refill>
  __device__ __forceinline__ void multiply_tiles(Load load, Refill refill, float (&sums)[4]) {
    float chains[2][4] = {};
    int stage = 0;
#pragma unroll 1
    for (int remaining = tiles_; remaining > 0; --remaining) {
      ptx::wait_for_copies<kStages - 1>();
      __syncwarp();
      const Tile weights = TileSource<Tile>::read(ring_ + stage, end_tile_ - remaining);
      const InputTile input = load(stage);
      __syncwarp();
      if (remaining > kStages) {
        copy_next_weights(stage);
        refill(stage);
      }
      ptx::commit_copies();
      multiply_tile(weights, weight_, input, remaining == 1, chains);
      stage = stage + kStageBytes == kRingBytes ? 0 : stage + kStageBytes;
    }
    add_chains(chains, sums);
  }

  // Eight lanes copy a token's share of a tile.
  __device__ static int copied_token(int pass) { return pass * 4 + lane_index() / 8; }

  __device__ void copy_next_weights(int stage) {
    next_weights_.copy(ptx::shared_address(ring_) + lane_index() * 16 + stage);
    next_weights_.advance();
  }

  // Rows past `tokens` are left as they are: they only reach columns of C that nobody reads.
  __device__ void copy_next_input(int tokens, int stage) {
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      if (copied_token(pass) < tokens) {
        ptx::copy_16_or_zero<kCachesInput>(input_address(copied_token(pass), lane_index() % 8) + stage,
                                           next_input_[pass], column_ < weight_.geometry.columns);
      }
      next_input_[pass] += kTileColumns;
    }
    column_ += kTileColumns;
  }

  // B operands for two steps. A single token fills all 8 columns.
  __device__ uint4 load_input(int stage, int first_chunk) const {
    return ptx::load_matrices(input_address(lane_index() % kTokens, first_chunk + lane_index() / 8) + stage);
  }

  __device__ ptx::SharedAddress input_address(int token, int chunk) const {
    return ptx::shared_address(ring_) + kTileBytes + ptx::swizzled<kInputTileBytes>(token, chunk);
  }

  const WeightView& weight_;
  int ring_stride_;
  std::byte* ring_;
  int tiles_;
  int end_tile_;
  // What this lane copies next.
  TileSource<Tile> next_weights_;
  const Bits16* next_input_[kCopyPasses];
  int column_;
  bool weights_prefetched_ = false;
};

}  // namespace nybble::cuda
