// A spread product's weights on their way through shared memory. A stage is a run of one strip's tiles, which
// comes in one bulk copy and goes to one crew.
#pragma once

#include "nybble/backends/cuda/product/idle_prefetch.cuh"
#include "nybble/backends/cuda/product/spread_block.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/ptx/wgmma.cuh"

namespace nybble::cuda {

struct StageBarriers {
  ptx::Barrier filled;
  ptx::Barrier emptied;
};
static_assert(kMostSpreadStages * sizeof(StageBarriers) <= kSpreadNotes);

// It ends with a barrier of the loading warps and the last.
__device__ inline void initialize_ring(const SpreadShape& shape) {
  const int warp = warp_index();
  if (warp < shape.stages && lane_index() == 0) {
    auto& stage = in_shared<StageBarriers>(spread_memory(warp * sizeof(StageBarriers)));
    stage.filled.initialize(1);
    stage.emptied.initialize(kCrewWarps * 32);
    ptx::fence_async_proxy();
  }
  __syncwarp();
  meet<SpreadMeeting::kStart>(loading_threads() + 32);
}

struct CopyOptions {
  // If it is not negative, the next kernel starts when so many stages are left to ask for.
  int next_kernel_lead = -1;
  // For strips that follow each other in memory: L2 fetches more of them while the ring is full and unread.
  IdlePrefetch ahead = {};
};

// The last warp's work. Lane s passes the weights of strip s. It may run before the previous kernel has
// finished.
template <WeightFormat kFormat>
__device__ void copy_strips(const SpreadShape& shape, int strip_bytes, int strips, const std::byte* own_strip,
                            CopyOptions options = {}) {
  const int stage_bytes = kCrewWarps * shape.warp_tiles * tile_bytes(kFormat);
  auto* barriers = &in_shared<StageBarriers>(spread_memory(0));
  const int last_before_next_kernel = max(strips * shape.strip_stages - 1 - options.next_kernel_lead, 0);
  ptx::RingCursor next;
  ptx::RingCursor landing;
  int copied = 0;
#pragma unroll 1
  for (int strip = 0; strip < strips; ++strip) {
    const auto* source = reinterpret_cast<const std::byte*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_strip), strip));
#pragma unroll 1
    for (int offset = 0; offset < strip_bytes; offset += stage_bytes, ++copied, next.advance(shape.stages)) {
      StageBarriers& stage = barriers[next.slot];
      if (copied >= shape.stages_in_flight) {
        barriers[landing.slot].filled.wait(landing.lap);
        landing.advance(shape.stages);
      }
      if (copied == shape.stages && lane_index() == 0) {
        options.ahead.ask(source + offset, own_strip + int64_t{strips} * strip_bytes, IdlePrefetch::kRunBytes,
                          [&] { return stage.emptied.has_ended(0); });
      }
      __syncwarp();
      if (copied >= shape.stages) stage.emptied.wait(next.lap ^ 1);
      ptx::copy_bytes_as_warp(spread_memory(shape.ring) + next.slot * stage_bytes, source + offset,
                              min(stage_bytes, strip_bytes - offset), stage.filled);
      if (options.next_kernel_lead >= 0 && copied == last_before_next_kernel) ptx::let_next_kernel_start();
    }
  }
}

// Every loading warp may have one. Those of the crews leave their own sums for each result.
template <class Tile>
class SpreadMultiplier {
 public:
  // It may run before the previous kernel has finished.
  __device__ SpreadMultiplier(const WeightView& weight, const SpreadShape& shape, int strips)
      : weight_(weight), shape_(shape) {
    const int warp = threadIdx.x / 32;
    const int first_token = lane_index() % 4 * 2;
    strips_ = warp < kSpreadMultipliers ? strips : 0;
    cursor_.slot = warp / kCrewWarps;
    strip_ = quotient(cursor_.slot, shape.strip_stages);
    stage_ = cursor_.slot - strip_ * shape.strip_stages;
    first_tile_ = warp % kCrewWarps * shape.warp_tiles;
    tokens_ = shape.tokens - first_token;
    barriers_ = spread_memory(0);
    tiles_ = spread_memory(shape.ring) + first_tile_ * kTileBytes;
    input_ = spread_memory(shape.input) + min(lane_index() % 8, shape.tokens - 1) * shape.row_bytes +
             lane_index() / 8 * 16;
    sums_ = sums_address(first_token, lane_index() / 4) + warp * 4;
    settle(strips_, cursor_.slot, strip_, stage_, first_tile_, tokens_, barriers_, tiles_, input_, sums_);
    // A crew may have no stage of some strip.
#pragma unroll 1
    for (int row = lane_index(); row < strips_ * shape.tokens * kStripRows; row += 32)
      in_shared<float>(sums_address(row / kStripRows, row % kStripRows) + warp * 4) = 0;
  }

  // input_offset(strip) is that of the first row which the strip meets, in bytes.
  template <class InputOffset>
  __device__ void multiply(InputOffset input_offset) {
    const int stage_tiles = kCrewWarps * shape_.warp_tiles;
    const bool wraps = shape_.stages < strips_ * shape_.strip_stages;
    float sums[4] = {};
#pragma unroll 1
    while (strip_ < strips_) {
      auto& barriers = in_shared<StageBarriers>(barriers_ + cursor_.slot * sizeof(StageBarriers));
      const int first_tile = stage_ * stage_tiles + first_tile_;
      ptx::SharedAddress input = input_ + input_offset(strip_) + first_tile * kInputTileBytes;
      ptx::SharedAddress tile = tiles_ + cursor_.slot * stage_tiles * kTileBytes;
      int left = min(shape_.warp_tiles, weight_.geometry.tiles - first_tile);
      barriers.filled.wait(cursor_.lap);
#pragma unroll 1
      for (; left > 0; --left, tile += kTileBytes, input += kInputTileBytes)
        add_tile(Tile(&in_shared<std::byte>(tile)), load_input_tile(input), sums);
      // Every lane arrives, since racecheck does not see that one could speak for its warp.
      barriers.emptied.arrive_if(wraps);
      const int strip = strip_;
      advance();
      if (strip_ != strip) store_and_clear(strip, sums);
    }
  }

 private:
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);

  __device__ __forceinline__ void add_tile(const Tile& tile, const InputTile& input, float (&sums)[4]) const {
    if constexpr (Tile::kFormat == WeightFormat::kFp8) {  // whose sums must leave each tile's units
      float own[4] = {};
      multiply_steps(tile, weight_, input, own, own);
      scale_halves(own, tile.factors_after(/*last=*/true));
#pragma unroll
      for (int index = 0; index < 4; ++index) sums[index] += own[index];
    } else {
      multiply_steps(tile, weight_, input, sums, sums);
    }
  }

  __device__ void advance() {
    cursor_.advance(shape_.stages, kSpreadCrews);
    strip_ += shape_.strips_a_round;
    stage_ += shape_.stages_a_round;
    if (stage_ < shape_.strip_stages) return;
    stage_ -= shape_.strip_stages;
    ++strip_;
  }

  __device__ __forceinline__ void store_and_clear(int strip, float (&sums)[4]) const {
    const ptx::SharedAddress first = sums_ + strip * shape_.tokens * kSpreadResultBytes;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int token = index % 2;
      if (token < tokens_)
        in_shared<float>(first + token * kSpreadResultBytes + index / 2 * 8 * kSpreadRowBytes) = sums[index];
      sums[index] = 0;
    }
  }

  const WeightView& weight_;
  const SpreadShape& shape_;
  int strips_;
  int strip_;
  int stage_;       // of that strip
  int first_tile_;  // of a stage
  int tokens_;      // from the first of this lane's two on
  ptx::RingCursor cursor_;
  ptx::SharedAddress barriers_;
  ptx::SharedAddress tiles_;
  ptx::SharedAddress input_;
  ptx::SharedAddress sums_;
};

}  // namespace nybble::cuda
