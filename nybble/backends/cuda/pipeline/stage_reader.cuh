// One multiplier warp's way through the ring of stages.
#pragma once

#include "nybble/backends/cuda/pipeline/results.cuh"
#include "nybble/backends/cuda/weights/wgmma_tile.cuh"

namespace nybble::cuda::pipeline {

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
  WgmmaTile<Tile> tiles[kWarpStrips];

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
      weights.tiles[strip] = WgmmaTile<Tile>{shared_.stages[slot()].weights[0][warp_ * kWarpStrips + strip]};
    }
    return weights;
  }

  // A warp may advance, and read the next stage, before it releases this one.
  __device__ __forceinline__ void advance() { stage_.advance(); }
  __device__ __forceinline__ void release(int slot) const {
    shared_.stage_ring.emptied[slot].arrive_as_warp();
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
