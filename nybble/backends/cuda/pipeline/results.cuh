// Finishes and stores one warp's sums: two neighbouring strips by up to 128 tokens.
#pragma once

#include "nybble/backends/cuda/pipeline/state.cuh"
#include "nybble/backends/cuda/product/transpose.cuh"

namespace nybble::cuda::pipeline {

constexpr int kGroups = kItemTokens / 8;
using WarpSums = float[kWarpStrips][kGroups][4];

template <class Element>
class ResultWriter {
 public:
  // Construct it before the product: it starts the loads of the rows' factors and biases.
  __device__ ResultWriter(const Product& product, const TokenTile& tile, int first_strip,
                          GatedActivation activation)
      : product_(product),
        activation_(activation),
        tile_(tile),
        first_column_(product.weight.geometry.output_of({first_strip, 0, 0})),
        rows_{{product.weight, tile.expert, first_strip}, {product.weight, tile.expert, first_strip + 1}} {}

  // `scratch` is this warp's own.
  __device__ __forceinline__ void store(const WarpSums& sums, uint4 (&scratch)[2][32]) const {
    if (!product_.wide_stores) {
      const bool plain_floats = product_.output.is_float32 && !product_.weight.geometry.gated;
      return plain_floats ? store_floats(sums) : store_singly(sums);
    }
    if (product_.weight.geometry.gated) return store_gated(sums, scratch);
    store_plain(sums, scratch);
  }

  __device__ __forceinline__ void store_plain(const WarpSums& sums, uint4 (&scratch)[2][32]) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * 8 >= tile_.count) break;
      const auto pair = [&](int strip, int half) {
        const RowFinish finish = rows_[strip].finish(half);
        return pack<Element>(finish(sums[strip][group][2 * half]), finish(sums[strip][group][2 * half + 1]));
      };
      store_transposed<4>({pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)}, group * 8, scratch[group % 2]);
    }
  }

  // The gated result for one of the two tokens that this lane has in a group.
  __device__ __forceinline__ float activated(const WarpSums& sums, int strip, int group, int token) const {
    return rows_[strip].activate(activation_, sums[strip][group][token], sums[strip][group][2 + token]);
  }

 private:
  __device__ __forceinline__ void store_singly(const WarpSums& sums) const {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      rows_[strip].store_tokens(product_.weight.geometry, activation_, product_.output, tile_.first,
                                tile_.count, sums[strip]);
    }
  }

  // Eight lanes write a token's 32 neighbouring bytes, so floats need no transposing.
  __device__ __forceinline__ void store_floats(const WarpSums& sums) const {
    const int64_t stride = product_.output.row_stride;
    const int own_token = lane_index() % 4 * 2;
    const int own_column = first_column_ + lane_index() / 4;
    float* row = static_cast<float*>(product_.output.data) + (tile_.first + own_token) * stride + own_column;
#pragma unroll
    for (int group = 0; group < kGroups; ++group, row += 8 * stride) {
      if (group * 8 >= tile_.count) break;
#pragma unroll
      for (int index = 0; index < kWarpStrips * 4; ++index) {
        const int strip = index / 4;
        const int half = index / 2 % 2;
        const int token = index % 2;
        const int column = strip * kStripRows + half * 8;
        if (group * 8 + own_token + token < tile_.count &&
            own_column + column < product_.weight.geometry.outputs) {
          row[token * stride + column] = rows_[strip].finish(half)(sums[strip][group][index % 4]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_gated(const WarpSums& sums, uint4 (&scratch)[2][32]) const {
    const auto pair = [&](int strip, int group) {
      return pack<Element>(activated(sums, strip, group, 0), activated(sums, strip, group, 1));
    };
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      if (group * 8 >= tile_.count) break;
      store_transposed<2>({pair(0, group), pair(1, group), pair(0, group + 1), pair(1, group + 1)}, group * 8,
                          scratch[group / 2 % 2]);
    }
  }

  template <int kAcross>
  __device__ __forceinline__ void store_transposed(const uint4& matrices, int first_token,
                                                   uint4 (&scratch)[32]) const {
    const uint4 columns = columns_of_token<kAcross>(matrices, scratch);
    const int token = lane_index() / kAcross;
    const int column = first_column_ + lane_index() % kAcross * 8;
    if (first_token + token >= tile_.count || column >= product_.weight.geometry.outputs) return;
    Element* row =
        static_cast<Element*>(product_.output.data) + (tile_.first + token) * product_.output.row_stride;
    *reinterpret_cast<uint4*>(row + column + first_token * product_.output.row_stride) = columns;
  }

  const Product& product_;
  GatedActivation activation_;
  TokenTile tile_;
  int first_column_;
  RowPairWriter<Element> rows_[kWarpStrips];
};

}  // namespace nybble::cuda::pipeline
