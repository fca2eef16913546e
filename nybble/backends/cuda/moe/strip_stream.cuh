// A warp's way through its share of a block's strips, each of which meets up to 8 tokens that are in shared
// memory. Its ring runs on from one strip into the next, so memory is never idle between them. Hopper only.
//
// Expanding FP4 takes two thirds of the time that memory does, so the loop over stages has room for little
// else.
#pragma once

#include "nybble/backends/cuda/moe/block_routing.cuh"
#include "nybble/backends/cuda/product/tile_product.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {

// Strips are numbered through all token tiles. A block takes an even share of them.
struct BlockStrips {
  int count;
  int first_tile;   // of tokens
  int first_strip;  // in that tile
  int last_tile;

  __device__ BlockStrips(int tiles, int strips) {
    const int least = quotient(tiles * strips, gridDim.x);
    const int longer_blocks = tiles * strips - least * gridDim.x;
    const int first = least * blockIdx.x + min(static_cast<int>(blockIdx.x), longer_blocks);
    count = least + (blockIdx.x < longer_blocks ? 1 : 0);
    first_tile = quotient(first, strips);
    first_strip = first - first_tile * strips;
    last_tile = quotient(first + count - 1, strips);
  }

  __device__ int first_position() const { return count > 0 ? token_tiles()[first_tile].first : 0; }
  __device__ int end_position() const {
    return count > 0 ? token_tiles()[last_tile].first + token_tiles()[last_tile].count : 0;
  }
};

template <class Tile>
class StripStream {
 public:
  // A barrier must follow.
  __device__ static void initialize() {
    const int warp = warp_index();
    if (warp >= kStreamedWarps || lane_index() > 0) return;
#pragma unroll
    for (int stage = 0; stage < kMostStreamStages; ++stage)
      barriers()[warp * kMostStreamStages + stage].initialize(1);
  }

  // 17 strips take two rounds, so 9 warps take them, and all finish at about the same time. The busy warps
  // also get the idle ones' stages.
  __device__ StripStream(const WeightView& weight, const StreamedShape& shape, const BlockStrips& strips)
      : weight_(weight) {
    const int before_last = max(strips.count - 1, 0);
    const int rounds = quotient(before_last, kStreamedWarps) + 1;
    warps_ = __shfl_sync(kAllLanes, quotient(before_last, rounds) + 1, 0);
    stages_ = __shfl_sync(kAllLanes, min(quotient(kStreamedStages, warps_), kMostStreamStages), 0);
    ring_ = shape.rings + warp_index() * stages_ * kStageBytes;
    filled_ = barriers() + warp_index() * kMostStreamStages;
    first_ = {strips.first_tile, strips.first_strip, warp_index() < warps_ ? strips.count : 0};
    move(first_, warp_index());
  }

  // It may run before the previous kernel has finished.
  __device__ void fill_ring() {
    ahead_ = first_;
    seek();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) refill(stage);
  }

  // input(position) is the address of a row of the input. For each strip, it calls start(tokens, strip), and
  // then the result of that with the sums. The next kernel may start as the first warp, which has the most
  // strips, nears its end.
  template <bool kLetsNextKernelStart, class Input, class Start>
  __device__ void multiply(Input input, Start start) {
    ptx::RingCursor stage;
#pragma unroll 1
    for (Place place = first_; place.remaining > 0; move(place, warps_)) {
      const TokenTile tokens = token_tiles()[place.tile];
      ptx::SharedAddress row =
          input(tokens.first + min(lane_index() % 8, tokens.count - 1)) + lane_index() / 8 * 16;
      const auto finish = start(tokens, place.strip);
      float sums[2][4] = {};
#pragma unroll 1
      for (int tiles = weight_.geometry.tiles; tiles > 0;
           tiles -= kStageTiles, row += kStageTiles * kInputTileBytes) {
        if (kLetsNextKernelStart && threadIdx.x == 0 && nears_its_end()) ptx::let_next_kernel_start();
        filled_[stage.slot].wait(stage.lap);
        multiply_stage(dynamic_shared_memory() + ring_ + stage.slot * kStageBytes, row, tiles, sums);
        __syncwarp();
        refill(stage.slot);
        stage.advance(stages_);
      }
      float total[1][4];
      add_chains(sums, total[0]);
      finish(total);
    }
  }

 private:
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  static constexpr int kStageTiles = stream_stage_tiles(Tile::kFormat);
  static constexpr int kStageBytes = kStageTiles * kTileBytes;

  struct Place {
    int tile;
    int strip;
    int remaining;  // of the block's strips, from this one on
  };

  __device__ static ptx::Barrier* barriers() {
    __shared__ ptx::Barrier all[kStreamedWarps * kMostStreamStages];
    return all;
  }

  __device__ void move(Place& place, int strips) const {
    place.remaining -= strips;
#pragma unroll 1
    for (place.strip += strips; place.strip >= weight_.geometry.strips;
         place.strip -= weight_.geometry.strips)
      ++place.tile;
  }

  __device__ bool nears_its_end() const {
    return ahead_.remaining <= warps_ && uncopied_bytes_ <= 3 * kStageBytes;
  }

  __device__ void seek() {
    uncopied_bytes_ = 0;
    if (ahead_.remaining <= 0) return;
    uncopied_bytes_ = weight_.geometry.strip_bytes;
    // The shuffle tells the compiler that the address is uniform, as a bulk copy needs.
    next_ = weight_.strip(__shfl_sync(kAllLanes, token_tiles()[ahead_.tile].expert, 0), ahead_.strip);
  }

  __device__ void refill(int stage) {
    if (uncopied_bytes_ == 0) return;
    ptx::copy_bytes_as_warp(ptx::shared_address(dynamic_shared_memory()) + ring_ + stage * kStageBytes, next_,
                            min(uncopied_bytes_, kStageBytes), filled_[stage]);
    next_ += kStageBytes;
    uncopied_bytes_ -= kStageBytes;
    if (uncopied_bytes_ > 0) return;
    move(ahead_, warps_);
    seek();
  }

  // `tiles` are left of the strip, from the first of this stage.
  __device__ __forceinline__ void multiply_stage(const std::byte* stage, ptx::SharedAddress row, int tiles,
                                                 float (&sums)[2][4]) const {
    const auto multiply_one = [&](int tile) {
      multiply_tile(Tile(stage + tile * kTileBytes), weight_, load_input_tile(row + tile * kInputTileBytes),
                    tile + 1 == tiles, sums);
    };
    if (tiles >= kStageTiles) {
#pragma unroll
      for (int tile = 0; tile < kStageTiles; ++tile) multiply_one(tile);
    } else {
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) multiply_one(tile);
    }
  }

  const WeightView& weight_;
  int warps_;
  int stages_;
  int ring_;
  ptx::Barrier* filled_;
  Place first_;
  // What is copied next.
  Place ahead_;
  const std::byte* next_;
  int uncopied_bytes_;
};

}  // namespace nybble::cuda
