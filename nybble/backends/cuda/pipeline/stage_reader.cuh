// One multiplier warp's way through the ring of stages.
#pragma once

#include "nybble/backends/cuda/pipeline/results.cuh"

namespace nybble::cuda::pipeline {

// A bf16 tile read one step at a time. Read whole, it would be carried round the loop in the very registers
// that wgmma takes, and the assembler lets the next tile overwrite those while products still read them.
struct SteppedBf16Tile {
  const uint4* own;

  SteppedBf16Tile() = default;
  __device__ explicit SteppedBf16Tile(const std::byte* tile)
      : own(reinterpret_cast<const uint4*>(tile) + lane_index()) {}

  __device__ uint4 step(int index, const WeightView&) const { return own[index * 32]; }
};

constexpr int kStageSteps = 4;

// A quarter of a stage of one warp's strips, as A operands.
struct Step {
  uint4 strips[kWarpStrips];

  template <int kTokens, class Element>
  __device__ __forceinline__ void start_products(WarpSums& sums, uint64_t stage_input, int index) const {
    ptx::Wgmma<kTokens>::template add<Element>(sums[0], strips[0], stage_input + 2 * index);
    ptx::Wgmma<kTokens>::template add<Element>(sums[1], strips[1], stage_input + 2 * index);
  }
};

// One warp's weights of a stage, not yet expanded.
template <class Tile>
struct StageWeights {
  std::conditional_t<std::is_same_v<Tile, Bf16Tile>, SteppedBf16Tile, Tile> tiles[kWarpStrips];

  __device__ __forceinline__ Step expand(int index, const WeightView& weight) const {
    return {ptx::pinned(tiles[0].step(index, weight)), ptx::pinned(tiles[1].step(index, weight))};
  }
};

template <class Tile>
class StageReader {
 public:
  __device__ StageReader(SharedState<Tile>& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ int slot() const { return stage_.slot; }
  __device__ ptx::SharedAddress input() const { return ptx::shared_address(shared_.stages[slot()].input); }

  // Waits for the current stage.
  __device__ __forceinline__ StageWeights<Tile> read_weights() const {
    shared_.stage_ring.wait_until_filled(stage_);
    StageWeights<Tile> weights;
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      using Reader = std::remove_reference_t<decltype(weights.tiles[0])>;
      weights.tiles[strip] = Reader{shared_.stages[slot()].weights[0][warp_ * kWarpStrips + strip]};
    }
    return weights;
  }

  // A warp may advance, and read the next stage, before it releases this one.
  __device__ __forceinline__ void advance() { stage_.advance(); }
  __device__ __forceinline__ void release(int slot) const {
    arrive_as_warp(shared_.stage_ring.emptied[slot]);
  }

  __device__ __forceinline__ void skip(int stages) {
    for (int step = 0; step < stages; ++step, advance()) {
      shared_.stage_ring.wait_until_filled(stage_);
      release(slot());
    }
  }

 private:
  SharedState<Tile>& shared_;
  int warp_;
  typename SharedState<Tile>::StageCursor stage_;
};

}  // namespace nybble::cuda::pipeline
