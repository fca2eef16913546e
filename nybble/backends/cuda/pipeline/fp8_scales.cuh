// The way that activations and their scales take through the FP8 pipeline.
//
// A gated item's 128 columns are one block. Multipliers leave it in shared memory, the publisher quantises
// it, and it becomes one stage of the down product. With MXFP4 weights there are no registers for a second
// set of sums, so sums are kept in units of the current stage's scale, and multiplied between stages by the
// ratio of the two scales.
#pragma once

#include "nybble/backends/cuda/pipeline/results.cuh"

namespace nybble::cuda::pipeline {

static_assert(kItemStrips * kStripRows / 2 == kFp8BlockColumns && kInputTileBytes == kFp8BlockColumns);

// A token tile has a row of scales for each block.
__device__ inline int first_scale_row(const Parameters& parameters, const Item& item) {
  return item.tile_index * parameters.products[1].stages;
}

__device__ inline float* block_scales(const Parameters& parameters, int scale_row) {
  return parameters.fp8.block_scales + int64_t{scale_row} * kItemTokens;
}

// Byte offset of a token's value at `place` in Fp8State::activated.
__device__ inline int held_offset(int token, int place) {
  return ptx::swizzled<kFp8BlockColumns * sizeof(float)>(token, place / 4) + place % 4 * sizeof(float);
}

// A multiplier leaves its part of a gated item. A lane's columns in the two strips have neighbouring places.
template <class Writer>
__device__ __forceinline__ void hold_activated(const Writer& writer, const WarpSums& sums, int tokens,
                                               int warp, std::byte* activated) {
  const int place = fp8_place(warp * kWarpStrips * 8 + lane_index() / 4);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group % 4 == 0 && group * 8 >= tokens) break;  // seldom, so that the exponentials overlap
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const int offset = held_offset(lane_index() % 4 * 2 + token, place) + group * held_offset(8, 0);
      *reinterpret_cast<float2*>(activated + offset) = {writer.activated(sums, 0, group, token),
                                                        writer.activated(sums, 1, group, token)};
    }
  }
}

// The publisher's warp. Eight lanes take a token, each four places of every run.
__device__ inline void quantize_item(const Parameters& parameters, const Item& item,
                                     const std::byte* activated) {
  constexpr int kRuns = kFp8BlockColumns / kRunColumns;
  const int block = item.first_strip / kItemStrips;
  const int width = parameters.products[1].input_row_bytes;
  const int runs = (width - block * kFp8BlockColumns) / kRunColumns;  // the last block may have fewer
  const int own_place = lane_index() % 8 * 4;
  float* scales = block_scales(parameters, first_scale_row(parameters, item) + block);
  std::byte* rows = parameters.fp8.activated + int64_t{item.tile.first} * width + block * kFp8BlockColumns;
#pragma unroll 1
  for (int first_token = 0; first_token < item.tile.count; first_token += 4) {
    const int token = first_token + lane_index() / 8;
    float4 values[kRuns] = {};
    float greatest = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float4& own = values[run];
      if (run < runs)
        own = *reinterpret_cast<const float4*>(activated + held_offset(token, run * kRunColumns + own_place));
      greatest = fmaxf(greatest, fmaxf(fmaxf(fabsf(own.x), fabsf(own.y)), fmaxf(fabsf(own.z), fabsf(own.w))));
    }
    const float scale = fp8_activation_scale(warp_max<8>(greatest));
    if (own_place == 0) scales[token] = scale;
    auto* target = reinterpret_cast<uint32_t*>(rows + token * width + own_place);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t word = to_e4m3(values[run], fast_reciprocal(scale));
      if (token < item.tile.count && run < runs) target[run * kRunColumns / 4] = word;
    }
  }
}

// One gatherer thread's part in bringing an item's scales to its stages.
class ScaleGatherer {
 public:
  __device__ void start(const Parameters& parameters, const Item& item, int thread) {
    thread_ = thread;
    in_blocks_ = item.product == 1;
    rows_[0] = first_scale_row(parameters, item);
    if (in_blocks_) return;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int row = item.group * parameters.dense.count + item.tile.first +
                      min(2 * thread + index, item.tile.count - 1);
      rows_[index] = parameters.grouped.source_rows != nullptr ? parameters.grouped.source_rows[row] : row;
    }
  }

  __device__ void copy(const Parameters& parameters, int step, int stages, StageScales& scales) const {
    const bool last = step == stages - 1;
    if (in_blocks_) {
      if (!last || thread_ * 4 < kItemTokens) {
        ptx::copy_16(ptx::shared_address(&scales) + thread_ * 16,
                     block_scales(parameters, rows_[0] + step) + thread_ * 4);
      }
    } else if (last) {  // the layer's input has one scale a token, so earlier stages need none
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        ptx::copy_4(ptx::shared_address(&scales.own[2 * thread_ + index]),
                    parameters.fp8.input_scales + rows_[index]);
      }
    }
  }

 private:
  static_assert(2 * kGathererWarps * 32 == kItemTokens);
  int thread_;
  bool in_blocks_;
  int32_t rows_[2] = {};  // of two tokens' input scales; or the first is that of the item's block scales
};

// Of the two tokens that this lane has in a group.
__device__ __forceinline__ float2 token_scales(const StageScales& scales, int group) {
  return *reinterpret_cast<const float2*>(scales.own + group * 8 + lane_index() % 4 * 2);
}

// sums += products · factors, for C operands.
__device__ __forceinline__ void add_products(float (&sums)[4], const float (&products)[4], float4 factors) {
  sums[0] = fmaf(products[0], factors.x, sums[0]);
  sums[1] = fmaf(products[1], factors.y, sums[1]);
  sums[2] = fmaf(products[2], factors.z, sums[2]);
  sums[3] = fmaf(products[3], factors.w, sums[3]);
}

// A warp works out the ratios that take sums from a stage's units to the next stage's, or after the last
// stage to the units that WeightView::factor expects.
__device__ __forceinline__ void work_out_ratios(const StageScales& scales, bool last, ScaleRatios& ratios) {
  constexpr float kFinalUnits = 1 << (kFp8GreatestExponent - 1);
  const auto two_from = [&](int token) {
    const float2 own = *reinterpret_cast<const float2*>(scales.own + token);
    float2 next = *reinterpret_cast<const float2*>(scales.next + token);
    if (last) next = {kFinalUnits, kFinalUnits};
    return float2{own.x * fast_reciprocal(next.x), own.y * fast_reciprocal(next.y)};
  };
  const int first_token = lane_index() / 4 * 16 + lane_index() % 4 * 2;
  const float2 low = two_from(first_token);
  const float2 high = two_from(first_token + 8);
  ratios[lane_index() / 4][lane_index() % 4] = {low.x, low.y, high.x, high.y};
  __syncwarp();
}

template <int kTokens>
class Rescaler {
 public:
  // The loads all start here. Left to the assembler, each would wait for its turn among the multiplications.
  __device__ __forceinline__ explicit Rescaler(const ScaleRatios& ratios) {
#pragma unroll
    for (int index = 0; index < ceil_div(kTokens, 16); ++index) {
      ratios_[index] = ptx::load_in_order(ptx::shared_address(&ratios[index][lane_index() % 4]));
    }
  }

  __device__ __forceinline__ void apply(WarpSums& sums) const {
    for (auto& strip : sums) ptx::pin<kTokens / 8>(strip);
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      const float4 four = ratios_[group / 2];
      const float two[2] = {group % 2 == 0 ? four.x : four.z, group % 2 == 0 ? four.y : four.w};
      for (auto& strip : sums) {
#pragma unroll
        for (int index = 0; index < 4; ++index) strip[group][index] *= two[index % 2];
      }
    }
    for (auto& strip : sums) ptx::pin<kTokens / 8>(strip);
  }

 private:
  float4 ratios_[ceil_div(kTokens, 16)];
};

}  // namespace nybble::cuda::pipeline
