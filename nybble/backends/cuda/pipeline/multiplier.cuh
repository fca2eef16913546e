// The role that does the arithmetic. Weights are wgmma's A operand, expanded in registers while earlier steps
// are still in the tensor cores. Tokens are its N, so an item costs in proportion to the tokens that it has.
#pragma once

#include "nybble/backends/cuda/pipeline/fp8_scales.cuh"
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

template <class Tile>
class Multiplier {
 public:
  __device__ Multiplier(SharedState<Tile>& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run(const Parameters& parameters) {
    for (ItemCursor slot;; slot.advance()) {
      const Item item = shared_.read_item(slot);
      // Shuffles tell the compiler that branches on these are uniform, as wgmma needs.
      const int tokens = __shfl_sync(kAllLanes, item.tile.count, 0);
      if (tokens == 0) return;
      const Product& product = parameters.products[__shfl_sync(kAllLanes, item.product, 0)];
      const int first_strip = __shfl_sync(kAllLanes, item.first_strip, 0) + warp_ * kWarpStrips;

      if (first_strip - warp_ % 4 * kWarpStrips < product.weight.geometry.strips) {
        const int first_row = item.tile.first + item.part * parameters.dense.count;
        const Writer writer(product, {item.tile.expert, first_row, tokens}, first_strip,
                            parameters.activation);
        WarpSums sums;
        ptx::clear(sums[0]);
        ptx::clear(sums[1]);
        if constexpr (kSplitsInput<Tile>) {
          multiply_by_warp(tokens, product, sums);
        } else {
          multiply_at_least<1, kItemTokens / kTokenStep>(tokens, product, sums);
        }
        ptx::pin(sums[0]);
        ptx::pin(sums[1]);
        finish(writer, product, sums, tokens, slot);
      } else {
        skip(product.stages);  // the weight ends before this warpgroup's strips
      }
      arrive_as_warp(shared_.item_stored[slot.slot]);
    }
  }

 private:
  using Element = typename Tile::Element;
  using Writer = ResultWriter<std::conditional_t<kIsFp8<Tile>, Bf16, Element>>;
  using TileReader = std::conditional_t<std::is_same_v<Tile, Bf16Tile>, SteppedBf16Tile, Tile>;

  // wgmma's width is part of the instruction, so there is code for each width: fewer for the rarer tiles.
  static constexpr int kTokenStep = !kIsCommonFp4<Tile> ? 32 : std::is_same_v<Element, Fp16> ? 16 : 8;

  __device__ __forceinline__ void finish(const Writer& writer, const Product& product, const WarpSums& sums,
                                         int tokens, ItemCursor slot) {
    if constexpr (!kIsFp8<Tile>) {
      writer.store(sums, shared_.transposed[warp_]);
    } else if (product.weight.geometry.gated) {
      shared_.item_ring.wait_until_emptied(
          slot.previous_again());  // the publisher has left that item's results
      hold_activated(writer, sums, tokens, warp_, shared_.fp8.activated);
    } else {
      writer.store_plain(sums, shared_.transposed[warp_]);
    }
  }

  // Takes the least width, from kLeast to kMost steps, that holds `tokens`.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void multiply_at_least(int tokens, const Product& product, WarpSums& sums) {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    if constexpr (kLeast == kMost) {
      multiply<kMost * kTokenStep>(product, sums);
    } else if (tokens <= kMiddle * kTokenStep) {
      multiply_at_least<kLeast, kMiddle>(tokens, product, sums);
    } else {
      multiply_at_least<kMiddle + 1, kMost>(tokens, product, sums);
    }
  }

  // Products are drained at the end of each stage, while the other warpgroup keeps the tensor cores busy.
  // With any in flight round the loop, the assembler reserves their registers throughout the kernel, for each
  // width.
  template <int kTokens>
  __device__ __forceinline__ void multiply(const Product& product, WarpSums& sums) {
    const WeightView& weight = product.weight;
    TileReader tiles[kWarpStrips];
    Step first_step = start_stage(tiles, weight);
#pragma unroll 1
    for (int remaining = product.stages;;) {
      const int slot = stage_.slot;
      const uint64_t input = ptx::input_descriptor(ptx::shared_address(shared_.stages[slot].input));
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const Step step = index == 0 ? first_step : expand(tiles, index, weight);
        ptx::wgmma_fence();
        ptx::Wgmma<kTokens>::template add<Element>(sums[0], step.strips[0], input + 2 * index);
        ptx::Wgmma<kTokens>::template add<Element>(sums[1], step.strips[1], input + 2 * index);
        ptx::wgmma_commit();
        if (index >= 2) ptx::wgmma_wait<2>();  // frees the registers of an earlier step
      }
      stage_.advance();
      if (--remaining > 0) first_step = start_stage(tiles, weight);
      drain<kTokens>(sums, slot, weight.geometry.gated, remaining == 0);
      release(slot);
      if (remaining == 0) return;
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void drain(WarpSums& sums, int slot, bool gated, bool last) {
    if constexpr (kIsFp8<Tile>) {
      const Rescaler<kTokens> rescaler(shared_.fp8.scales[slot], last);
      ptx::wgmma_wait<0>();
      if (last || !gated) rescaler.apply(sums);
    } else {
      ptx::wgmma_wait<0>();
    }
  }

  // wgmma cannot split its input, so these rare tiles take mma.sync, which has the same sums.
  __device__ __forceinline__ void multiply_by_warp(int tokens, const Product& product, WarpSums& sums) {
    TileReader tiles[kWarpStrips];
#pragma unroll 1
    for (int remaining = product.stages; remaining > 0; --remaining, stage_.advance()) {
      start_stage(tiles, product.weight);
      const ptx::SharedAddress rows = ptx::shared_address(shared_.stages[stage_.slot].input);
#pragma unroll
      for (int index = 0; index < 4; index += 2) {
        const Step steps[2] = {expand(tiles, index, product.weight),
                               expand(tiles, index + 1, product.weight)};
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (group * 8 >= tokens) break;
          const uint4 input =
              ptx::load_matrices(rows + ptx::swizzled<kInputTileBytes>(group * 8 + lane_index() % 8,
                                                                       2 * index + lane_index() / 8));
#pragma unroll
          for (int strip = 0; strip < kWarpStrips; ++strip) {
            multiply_step<Tile>(sums[strip][group], steps[0].strips[strip], input.x, input.y);
            multiply_step<Tile>(sums[strip][group], steps[1].strips[strip], input.z, input.w);
          }
        }
      }
      release(stage_.slot);
    }
  }

  // A quarter of a stage of this warp's strips, as A operands.
  struct Step {
    uint4 strips[kWarpStrips];
  };

  __device__ __forceinline__ static Step expand(const TileReader (&tiles)[kWarpStrips], int index,
                                                const WeightView& weight) {
    return {ptx::pinned(tiles[0].step(index, weight)), ptx::pinned(tiles[1].step(index, weight))};
  }

  __device__ __forceinline__ Step start_stage(TileReader (&tiles)[kWarpStrips], const WeightView& weight) {
    shared_.stage_ring.wait_until_filled(stage_);
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      tiles[strip] = TileReader(shared_.stages[stage_.slot].weights[warp_ * kWarpStrips + strip]);
    }
    return expand(tiles, 0, weight);
  }

  __device__ __forceinline__ void skip(int stages) {
    for (int step = 0; step < stages; ++step, stage_.advance()) {
      shared_.stage_ring.wait_until_filled(stage_);
      release(stage_.slot);
    }
  }

  __device__ __forceinline__ void release(int slot) { arrive_as_warp(shared_.stage_ring.emptied[slot]); }

  SharedState<Tile>& shared_;
  int warp_;
  typename SharedState<Tile>::StageCursor stage_;
};

}  // namespace nybble::cuda::pipeline
