// A multiplier's loops over the stages of one item. Weights are wgmma's A operand, expanded in registers
// while earlier steps are still in the tensor cores. Tokens are its N, so an item costs in proportion to its
// tokens.
//
// Products are drained at the end of each stage, while the other warpgroup keeps the tensor cores busy. With
// any in flight round a loop, the assembler reserves their registers throughout the kernel, for each width.
#pragma once

#include "nybble/backends/cuda/pipeline/fp8_scales.cuh"
#include "nybble/backends/cuda/pipeline/stage_reader.cuh"

namespace nybble::cuda::pipeline {

template <int kTokens, class Tile>
__device__ __forceinline__ void multiply_in_16_bits(StageReader<Tile>& reader, const Product& product,
                                                    WarpSums& sums) {
  StageWeights<Tile> weights = reader.read_weights();
  Step first_step = weights.expand(0, product.weight);
#pragma unroll 1
  for (int remaining = product.stages;;) {
    const int slot = reader.slot();
    const uint64_t input = ptx::input_descriptor(reader.input());
#pragma unroll
    for (int index = 0; index < kStageSteps; ++index) {
      const Step step = index == 0 ? first_step : weights.expand(index, product.weight);
      ptx::wgmma_fence();
      step.start_products<kTokens, typename Tile::Element>(sums, input, index);
      ptx::wgmma_commit();
      if (index >= 2) ptx::wgmma_wait<2>();  // frees the registers of an earlier step
    }
    reader.advance();
    if (--remaining > 0) {
      weights = reader.read_weights();
      first_step = weights.expand(0, product.weight);
    }
    ptx::wgmma_wait<0>();
    reader.release(slot);
    if (remaining == 0) return;
  }
}

// An FP8 step takes longer to expand than to multiply, so a whole stage is expanded before its products
// start: half while the stage before it finishes, and half while the other warpgroup multiplies. With
// kBlockScales the input has a scale for each stage; without, one for all.
template <int kTokens, bool kBlockScales>
__device__ __forceinline__ void multiply_in_fp8(StageReader<Fp8Tiles>& reader, const Product& product,
                                                const StageScales* scales, ScaleRatios& scratch,
                                                WarpSums& sums) {
  constexpr int kHalf = kStageSteps / 2;
  StageWeights<Fp8Tiles> weights = reader.read_weights();
  Step steps[kStageSteps];
  const auto expand_half = [&](int first) {
#pragma unroll
    for (int index = first; index < first + kHalf; ++index)
      steps[index] = weights.expand(index, product.weight);
  };
  expand_half(0);
  expand_half(kHalf);
#pragma unroll 1
  for (int remaining = product.stages;;) {
    const int slot = reader.slot();
    const uint64_t input = ptx::input_descriptor(reader.input());
    const bool last = --remaining == 0;
#pragma unroll
    for (int index = 0; index < kStageSteps; ++index) {
      if (index % kHalf == 0) ptx::wgmma_fence();
      steps[index].start_products<kTokens, Fp8>(sums, input, index);
      if (index % kHalf == kHalf - 1) ptx::wgmma_commit();
    }
    reader.advance();
    if (kBlockScales) work_out_ratios(scales[slot], last, scratch);
    if (last) {
      if (!kBlockScales) work_out_ratios(scales[slot], last, scratch);
      const Rescaler<kTokens> rescaler(scratch);
      ptx::wgmma_wait<0>();
      reader.release(slot);
      return rescaler.apply(sums);
    }
    weights = reader.read_weights();
    ptx::wgmma_wait<1>();  // frees the first half's registers
    expand_half(0);
    ptx::wgmma_wait<0>();
    if constexpr (kBlockScales) {
      const Rescaler<kTokens> rescaler(scratch);
      reader.release(slot);
      rescaler.apply(sums);
    } else {
      reader.release(slot);
    }
    expand_half(kHalf);
  }
}

// wgmma cannot split its input, so the rare tiles that need that take mma.sync, which has the same sums.
template <class Tile>
__device__ __forceinline__ void multiply_by_warp(StageReader<Tile>& reader, const Product& product,
                                                 int tokens, WarpSums& sums) {
#pragma unroll 1
  for (int remaining = product.stages; remaining > 0; --remaining, reader.advance()) {
    const StageWeights<Tile> weights = reader.read_weights();
#pragma unroll
    for (int index = 0; index < kStageSteps; index += 2) {
      const Step steps[2] = {weights.expand(index, product.weight),
                             weights.expand(index + 1, product.weight)};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group * 8 >= tokens) break;
        const uint4 input =
            ptx::load_matrices(reader.input() + ptx::swizzled<kInputTileBytes>(group * 8 + lane_index() % 8,
                                                                               2 * index + lane_index() / 8));
#pragma unroll
        for (int strip = 0; strip < kWarpStrips; ++strip) {
          multiply_step<Tile>(sums[strip][group], steps[0].strips[strip], input.x, input.y);
          multiply_step<Tile>(sums[strip][group], steps[1].strips[strip], input.z, input.w);
        }
      }
    }
    reader.release(reader.slot());
  }
}

}  // namespace nybble::cuda::pipeline
