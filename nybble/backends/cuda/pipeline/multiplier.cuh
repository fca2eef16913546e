// The role that does the arithmetic: it multiplies two strips of each item, and stores the results.
#pragma once

#include "nybble/backends/cuda/pipeline/products.cuh"

namespace nybble::cuda::pipeline {

template <class Tile>
class Multiplier {
 public:
  __device__ Multiplier(SharedState<Tile>& shared, int warp)
      : shared_(shared), warp_(warp), reader_(shared, warp) {}

  __device__ __forceinline__ void run(const Parameters& parameters) {
    for (ItemCursor slot;; slot.advance()) {
      const Item item = shared_.read_item(slot);
      // Shuffles tell the compiler that branches on these are uniform, as wgmma needs.
      const int tokens = __shfl_sync(kAllLanes, item.tile.count, 0);
      if (tokens == 0) return;
      const int product_index = __shfl_sync(kAllLanes, item.product, 0);
      const Product& product = parameters.products[product_index];
      takes_activated_ = !kIsDenseFp8 && product_index == 1;
      const int first_strip = __shfl_sync(kAllLanes, item.first_strip, 0) + warp_ * kWarpStrips;

      if (first_strip - warp_ % 4 * kWarpStrips < product.weight.geometry.strips) {
        const int first_row = item.tile.first + item.part * parameters.dense.count;
        const Writer writer(product, {item.tile.expert, first_row, tokens}, first_strip,
                            parameters.activation);
        WarpSums sums;
        ptx::clear(sums[0]);
        ptx::clear(sums[1]);
        if constexpr (kSplitsInput<Tile>) {
          multiply_by_warp(reader_, product, tokens, sums);
        } else {
          multiply_at_least<1, kItemTokens / kTokenStep>(tokens, product, sums);
        }
        ptx::pin(sums[0]);
        ptx::pin(sums[1]);
        finish(writer, sums, tokens, slot);
      } else {
        reader_.skip(product.stages);  // the weight ends before this warpgroup's strips
      }
      shared_.item_stored[slot.slot].arrive();
    }
  }

 private:
  using Element = typename Tile::Element;
  using Writer = ResultWriter<std::conditional_t<kIsFp8<Tile>, Bf16, Element>>;

  static constexpr bool kIsDenseFp8 = std::is_same_v<Tile, StoredFp8Tiles<true>>;
  static constexpr bool kTakesStoredFp8 = kIsDenseFp8 || std::is_same_v<Tile, StoredFp8Tiles<false>>;
  // wgmma's width is part of the instruction, so there is code for each width: fewer for the rarer tiles.
  static constexpr int kTokenStep = kTakesStoredFp8                 ? 16
                                    : !kIsCommonFp4<Tile>           ? 32
                                    : std::is_same_v<Element, Fp16> ? 16
                                                                    : 8;

  __device__ __forceinline__ void finish(const Writer& writer, const WarpSums& sums, int tokens,
                                         ItemCursor slot) {
    if constexpr (!kIsFp8<Tile> || kIsDenseFp8) {
      writer.store(sums, shared_.transposed[warp_]);
    } else if (!takes_activated_) {
      // The publisher must have left the results of the item before.
      shared_.item_ring.wait_until_emptied(slot.previous_again());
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

  template <int kTokens>
  __device__ __forceinline__ void multiply(const Product& product, WarpSums& sums) {
    if constexpr (!kIsFp8<Tile>) {
      multiply_in_16_bits<kTokens>(reader_, product, sums);
    } else if constexpr (kTakesStoredFp8) {
      takes_activated_ ? multiply_stored_fp8<kTokens, true>(reader_, product, shared_.fp8.scales, sums)
                       : multiply_stored_fp8<kTokens, false>(reader_, product, shared_.fp8.scales, sums);
    } else if (!takes_activated_) {
      multiply_in_fp8<kTokens, false>(reader_, product, shared_.fp8.scales, shared_.fp8.ratios[warp_], sums);
    } else {
      multiply_in_fp8<kTokens, true>(reader_, product, shared_.fp8.scales, shared_.fp8.ratios[warp_], sums);
    }
  }

  SharedState<Tile>& shared_;
  int warp_;
  bool takes_activated_ = false;  // the item is of an MoE layer's second product
  StageReader<Tile> reader_;
};

}  // namespace nybble::cuda::pipeline
